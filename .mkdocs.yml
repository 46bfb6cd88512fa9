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
      - clusters.md
      - operating.md
      - offload.md
      - schedules.md
      - async.md
      - tracing.md
  - Hosts:
      - django.md
      - django-tasks.md
      - flask.md
      - fastapi.md
      - windows.md
  - Looking things up:
      - reference.md
      - logging.md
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
