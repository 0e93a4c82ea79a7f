project:
  type: website

format:
  html:
    theme: default  # the others fetch fonts from elsewhere
    css: styles.css
    toc: true
    html-math-method: mathml  # browsers draw it themselves, offline too
    grid:
      body-width: 980px  # for lines of 120 characters

website:
  title: ssdl_fastai
  page-navigation: true
  page-footer: A research tool, not a medical device.
  sidebar:
    style: docked
    search: true
    contents:
      - { text: Overview, href: index.ipynb }
      - section: Tutorials
        contents: tutorials/*.ipynb
      - section: Manual
        contents:
          - manual/data.md
          - manual/commands.md
          - manual/recipes.md
          - manual/audit.md
          - manual/report.md
          - manual/callbacks.md
          - manual/export.md
          - manual/large.md
          - manual/studies.md
      - section: Papers
        contents: papers/*.ipynb
      - section: Benchmarks
        contents: benchmarks/*.ipynb
      - section: Source  # without the **, Quarto would add a level named after the folder
        contents:
          - section: Foundations
            contents: api/**/0*.ipynb
          - section: Data
            contents: api/**/1*.ipynb
          - section: Methods
            contents: api/**/2*.ipynb
          - section: Evaluation
            contents: api/**/3*.ipynb
          - section: Workflow
            contents: api/**/4*.ipynb
          - section: Studies
            contents: api/**/5*.ipynb
          - section: Interface
            contents: api/**/6*.ipynb
      - manual/development.md
      - manual/changelog.md

metadata-files: [nbdev.yml]
