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
      - check.md
      - fix.md
      - deploy.md
      - watch.md
      - decide.md
      - train.md
      - results.md
      - files.md
  - changelog.md
  - Contributing:
      - architecture.md
      - contributing.md
