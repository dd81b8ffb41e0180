site_name: est_cert
theme:
  name: material
  font: false
  features: [toc.integrate, navigation.sections, content.code.copy]
hooks: [scripts/site_pages.py]
markdown_extensions: [tables, pymdownx.superfences, pymdownx.highlight]
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_source: false
            filters: ["!^_", "!^(key|titles|saved_fields)$"]
nav:
  - index.md
  - Manual:
      - own-model.md
      - shift.md
      - monitoring.md
      - decide.md
      - calibration.md
      - metrics.md
      - guarantees.md
      - degraded.md
      - training.md
      - methods.md
      - corruptions.md
      - studies.md
      - performance.md
      - files.md
  - changelog.md
  - Contributing:
      - architecture.md
      - contributing.md
