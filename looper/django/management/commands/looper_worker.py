"""`manage.py looper_worker`."""

from typing import Any

from django.core.management.base import CommandParser

from looper.django.command import DaemonCommand
from looper.django.tasks import Worker


class Command(DaemonCommand, Worker):
    help = "Run the tasks of django.tasks."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--backend", default=self.backend, help="An alias from TASKS.")
        parser.add_argument(
            "--queue", action="append", help="Take only this queue's tasks. It may be repeated."
        )
        parser.add_argument("--concurrency", type=int, default=1, help="How many run at once.")
        parser.add_argument("--task-timeout", type=float, help="Seconds. Hard with --processes.")

    def _take_arguments(self, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        super()._take_arguments(args, options)
        self.backend, self.queues = options["backend"], options["queue"]
        self.concurrency, self.timeout = options["concurrency"], options["task_timeout"]
