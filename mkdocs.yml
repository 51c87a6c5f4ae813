# make docs (Zensical reads this file)
site_name: zo-fed
site_description: Zeroth-order federated fine-tuning
use_directory_urls: false
theme:
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
markdown_extensions: [tables, pymdownx.superfences, pymdownx.highlight, {toc: {permalink: true}}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            members: false
nav:
  - index.md
  - Tutorials: [first-run.md, own-data.md, new-method.md]
  - How to:
      - data.md
      - running.md
      - predict.md
      - sites.md
      - python.md
      - reports.md
      - memory.md
      - privacy.md
      - toolbox.md
      - deployment.md
      - decomfl.md
  - Reference:
      - options.md
      - api.md
      - method-interface.md
      - tasks.md
      - models.md
      - methods.md
      - run-folder.md
      - leaderboard.md
      - performance.md
      - scaling.md
      - limits.md
      - glossary.md
  - How it works: [method.md, fast.md, secure-aggregation.md, security.md, faults.md, architecture.md]
