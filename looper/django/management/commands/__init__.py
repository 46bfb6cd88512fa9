"""The commands that come with `looper.django` in INSTALLED_APPS."""
