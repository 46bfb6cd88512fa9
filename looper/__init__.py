"""A polling worker for the table your application already has."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from looper.backoff import Backoff as Backoff
    from looper.cli.script import main as main
    from looper.delivery.claim import Claim as Claim
    from looper.delivery.claim import current_claim as current_claim
    from looper.delivery.helper import next_for_delivery as next_for_delivery
    from looper.delivery.holder import Counts as Counts
    from looper.errors import ClaimLost as ClaimLost
    from looper.errors import ConfigError as ConfigError
    from looper.errors import GiveUp as GiveUp
    from looper.errors import LooperError as LooperError
    from looper.errors import Postpone as Postpone
    from looper.loop import AGAIN as AGAIN
    from looper.loop import Looper as Looper
    from looper.loop import run_all as run_all
    from looper.outbox import Outbox as Outbox
    from looper.reports.counts import Status as Status
    from looper.reports.failures import ErrorGroup as ErrorGroup
    from looper.reports.failures import Failure as Failure
    from looper.reports.why import Explanation as Explanation
    from looper.schedule.scheduler import Scheduler as Scheduler
    from looper.schedule.timing import cron as cron
    from looper.schedule.timing import every as every
    from looper.table.delivered import Clear as Clear
    from looper.table.delivered import Delete as Delete
    from looper.table.delivered import Flag as Flag
    from looper.table.limit import Limit as Limit
    from looper.tasks.at import AtError as AtError
    from looper.tasks.offloading import offload as offload
    from looper.tasks.offloading import offload_many as offload_many
    from looper.tasks.registry import task as task
    from looper.tasks.schema import declare_tasks as declare_tasks
    from looper.tasks.status import TaskStatus as TaskStatus
    from looper.tasks.status import cancel as cancel
    from looper.tasks.status import task_status as task_status
    from looper.tasks.worker import TaskWorker as TaskWorker
    from looper.worker.worker import Worker as Worker

# Lazy, so that the bare loop and `looper status` never pay for importing SQLAlchemy.
_HOMES = {
    "AGAIN": "loop",
    "AtError": "tasks.at",
    "Backoff": "backoff",
    "Claim": "delivery.claim",
    "ClaimLost": "errors",
    "Clear": "table.delivered",
    "ConfigError": "errors",
    "Counts": "delivery.holder",
    "Delete": "table.delivered",
    "ErrorGroup": "reports.failures",
    "Explanation": "reports.why",
    "Failure": "reports.failures",
    "Flag": "table.delivered",
    "GiveUp": "errors",
    "Limit": "table.limit",
    "Looper": "loop",
    "LooperError": "errors",
    "Outbox": "outbox",
    "Postpone": "errors",
    "Scheduler": "schedule.scheduler",
    "Status": "reports.counts",
    "TaskStatus": "tasks.status",
    "TaskWorker": "tasks.worker",
    "Worker": "worker.worker",
    "cancel": "tasks.status",
    "cron": "schedule.timing",
    "current_claim": "delivery.claim",
    "declare_tasks": "tasks.schema",
    "every": "schedule.timing",
    "main": "cli.script",
    "next_for_delivery": "delivery.helper",
    "offload": "tasks.offloading",
    "offload_many": "tasks.offloading",
    "run_all": "loop",
    "task": "tasks.registry",
    "task_status": "tasks.status",
}

if not TYPE_CHECKING:  # a type checker that saw __getattr__ would accept any misspelt name
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'looper' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"looper.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
