"""Find the mistakes in a worker's command that show without a database."""

import importlib
import importlib.util
from pathlib import Path

from django.core import checks
from django.core.exceptions import FieldError
from django.core.management import get_commands

from looper import log
from looper.django.outboxes import ModelOutbox
from looper.errors import ConfigError

_NOT_THE_PROJECTS = ("django.core", "looper.django")


def check_commands(**_: object) -> list[checks.CheckMessage]:
    errors: list[checks.CheckMessage] = []
    for name, app in get_commands().items():
        module = f"{app}.management.commands.{name}"
        try:
            if app not in _NOT_THE_PROJECTS and _mentions_looper(module):
                _check(getattr(importlib.import_module(module), "Command", None))
        except (ConfigError, FieldError) as error:
            errors.append(checks.Error(str(error), obj=module, id="looper.E001"))
        except Exception as error:  # what it needs may be installed only where it runs
            text = f"it can't be imported here, so it was not checked ({log.summary(error)})"
            errors.append(checks.Warning(text, obj=module, id="looper.W001"))
    return errors


def _mentions_looper(module: str) -> bool:
    """Other commands are not imported, as they may be slow, or need what isn't installed."""
    spec = importlib.util.find_spec(module)
    return bool(spec and spec.origin and b"looper" in Path(spec.origin).read_bytes())


def _check(command: object) -> None:
    table = getattr(command, "table", None)
    if isinstance(table, ModelOutbox) and table.q is not None:
        table.model._base_manager.filter(table.q)  # which looks its fields up, and runs nothing
