"""What to run, and how: targets, options and pyproject.toml. It imports no application."""
