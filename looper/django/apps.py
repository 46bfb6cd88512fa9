"""With `looper.django` in INSTALLED_APPS, `manage.py check` looks at the workers' commands."""

from django.apps import AppConfig
from django.core import checks

from looper.django.checks import check_commands


class LooperConfig(AppConfig):
    name = "looper.django"
    label = "looper"

    def ready(self) -> None:
        checks.register(check_commands, "looper")
