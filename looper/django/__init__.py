"""Looper in a Django project: its databases, its models, and `manage.py`."""

try:
    from looper.django.command import DaemonCommand
    from looper.django.databases import database
    from looper.django.ledger import CreateLedger
    from looper.django.outboxes import outbox
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "django":
        raise
    # Still an ImportError, for code that imports this only where it can.
    raise ModuleNotFoundError(
        "looper.django needs Django; run: pip install 'looper-worker[django]'", name="django"
    ) from None

__all__ = ["CreateLedger", "DaemonCommand", "database", "outbox"]
