site_name: Looper
theme: readthedocs
extra_css: [extra.css]
nav:
  - index.md
  - quickstart.md
  - Using it:
      - your-table.md
      - flow.md
      - guarantees.md
      - testing.md
      - production.md
      - offload.md
      - schedules.md
  - Hosts:
      - django.md
      - flask.md
      - fastapi.md
      - windows.md
  - Looking things up:
      - reference.md
      - commands.md
      - performance.md
      - architecture.md
      - changelog.md
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - tables
  - fenced_code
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
            show_bases: false
            members_order: source
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
