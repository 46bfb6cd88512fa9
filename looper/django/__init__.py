"""Looper in a Django project: its databases, its models, and `manage.py`."""

from looper.django.command import DaemonCommand
from looper.django.databases import database
from looper.django.ledger import CreateLedger
from looper.django.outboxes import outbox

__all__ = ["CreateLedger", "DaemonCommand", "database", "outbox"]
