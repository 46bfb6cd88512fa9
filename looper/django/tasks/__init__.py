"""A backend for `django.tasks`, which comes with Django 6, and the worker that runs its tasks."""

import django

from looper.errors import ConfigError

# Task queues import every installed app's `tasks` module, so an older Django must be able to.
if django.VERSION >= (6,):
    from looper.django.tasks.backend import Backend
    from looper.django.tasks.worker import Worker
else:

    def __getattr__(name: str) -> object:
        if name in __all__:
            raise ConfigError(f"django.tasks needs Django 6, not {django.__version__}")
        raise AttributeError(name)


__all__ = ["Backend", "Worker"]
