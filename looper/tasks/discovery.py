"""Find the tasks of a Django project, which imports no app's `tasks` module by itself."""

import functools
import importlib
import importlib.util
import sys

from looper import log


def import_django_tasks() -> None:
    """Import each installed app's `tasks` module, if this process has set Django up."""
    django_apps = sys.modules.get("django.apps")
    if django_apps is not None and django_apps.apps.ready:
        for app in django_apps.apps.get_app_configs():
            if hasattr(app.module, "__path__"):
                _import_if_present(f"{app.name}.tasks")


@functools.cache
def _import_if_present(module: str) -> None:
    try:
        if importlib.util.find_spec(module):
            importlib.import_module(module)
    except ImportError as error:
        # A third party's app may have tasks for a queue that is not installed.
        log.warning("tasks.unimported", module=module, error=log.summary(error))
