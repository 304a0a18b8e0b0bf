site_name: c2prompt_jax
site_description: Federated continual learning in JAX and Flax
site_dir: build/site
theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from another host.
hooks:
  - scripts/docs_links.py
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [scripts/docs_doctests.py]
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - How-to guides:
      - data.md
      - reports.md
      - runs.md
      - new-knowledge.md
      - sites.md
      - privacy.md
      - machines.md
      - reproducing.md
      - aggregators.md
      - new-method.md
      - checking-a-method.md
  - Ideas:
      - glossary.md
      - method.md
      - scenarios.md
      - baselines.md
      - architecture.md
  - Reference:
      - configuration.md
      - api.md
      - reference.md
      - backbones.md
      - cache.md
  - Results:
      - results.md
      - performance.md
