site_name: minrank
site_description: What is the smallest attention rank that solves my task?
use_directory_urls: false
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, src]
exclude_docs: __pycache__/

theme:
  name: readthedocs
  highlightjs: false  # It comes from another host. Pygments colours the code at build time.
extra_css: [manual.css, pygments.css]

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [.ci/mkdocs_hooks.py]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [.ci/mkdocs_hooks.py:FenceDoctests]
            filters: ["!^_"]
            heading_level: 3
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: README.md
  - Tutorial:
      - From a CSV to an answer: tutorial/digits.md
  - How-to:
      - Sweeping: how-to/sweeps.md
      - Searching: how-to/find.md
      - Predicting: how-to/predict.md
      - how-to/your-module.md
      - how-to/your-data.md
      - how-to/sentences.md
      - how-to/forecasts.md
      - how-to/extending.md
      - how-to/language-models.md
      - how-to/shrink.md
      - how-to/shrink-any-model.md
      - how-to/audit.md
      - Watching and exporting: how-to/dashboard.md
      - GPUs and several devices: how-to/devices.md
      - Running on a cluster: how-to/cluster.md
  - Reference:
      - reference/models-and-tasks.md
      - Recurrent mixers: reference/mixers.md
      - reference/hydra.md
      - reference/lightning.md
      - reference/python.md
      - reference/api.md
      - reference/results.md
      - reference/performance.md
      - CHANGELOG.md
  - Explanation:
      - explanation/verdicts.md
      - explanation/entropic-bound.md
      - explanation/three-token.md
      - explanation/architecture.md
  - CONTRIBUTING.md
