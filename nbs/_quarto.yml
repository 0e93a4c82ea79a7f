project:
  type: website

format:
  html:
    theme: cosmo
    toc: true

website:
  title: ssdl_fastai
  sidebar:
    contents:
      - index.ipynb
      - section: Tutorials
        contents: tutorials/*
      - section: Manual
        contents: manual/*
      - section: Papers
        contents: papers/*
      - section: Benchmarks
        contents: benchmarks/*
      - section: Source
        contents: api/*
