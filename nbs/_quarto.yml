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
          - manual/images.md
          - manual/data.md
          - manual/public-sets.md
          - manual/findings.md
          - manual/label.md
          - manual/choosing.md
          - manual/commands.md
          - manual/recipes.md
          - manual/encoders.md
          - manual/audit.md
          - manual/report.md
          - manual/evaluate.md
          - manual/maps.md
          - manual/callbacks.md
          - manual/export.md
          - manual/large.md
          - manual/studies.md
      - section: Papers
        contents: papers/*.ipynb
      - section: Benchmarks
        contents: benchmarks/*.ipynb
      - section: Source
        contents:
          - { section: core, href: api/core/index.ipynb, contents: api/core/*.ipynb }
          - { section: pixels, href: api/pixels/index.ipynb, contents: api/pixels/*.ipynb }
          - { section: data, href: api/data/index.ipynb, contents: api/data/*.ipynb }
          - { section: encoder, href: api/encoder/index.ipynb, contents: api/encoder/*.ipynb }
          - { section: head, href: api/head/index.ipynb, contents: api/head/*.ipynb }
          - { section: ood, href: api/ood/index.ipynb, contents: api/ood/*.ipynb }
          - { section: callback, href: api/callback/index.ipynb, contents: api/callback/*.ipynb }
          - { section: audit, href: api/audit/index.ipynb, contents: api/audit/*.ipynb }
          - { section: report, href: api/report/index.ipynb, contents: api/report/*.ipynb }
          - { section: workflow, href: api/workflow/index.ipynb, contents: api/workflow/*.ipynb }
          - { section: study, href: api/study/index.ipynb, contents: api/study/*.ipynb }
          - { section: label, href: api/label/index.ipynb, contents: api/label/*.ipynb }
          - api/index.ipynb
          - api/all.ipynb
          - api/report_data.ipynb
          - api/cli.ipynb
          - api/commands.ipynb
          - api/arguments.ipynb
      - manual/development.md
      - manual/changelog.md

metadata-files: [nbdev.yml]
