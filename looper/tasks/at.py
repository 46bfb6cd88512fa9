"""Ask Unix `at` to run a task. `at_job` is the other end."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from datetime import datetime

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

from looper import log
from looper.db.dialects import dialect_for
from looper.db.dialects.base.tasks import NewTask
from looper.db.errors import reason
from looper.db.resolve import resolve, single_connection
from looper.errors import ConfigError, LooperError
from looper.tasks import creation, store
from looper.tasks.destination import Destination
from looper.tasks.registry import Task
from looper.tasks.status import look_up

_START = (
    "import json, sys; job = json.load(sys.stdin); sys.path[:] = job['path']; "
    "from looper.tasks.at_job import main; main(job)"
)
_NO_DAEMON = ("No atd running", "at daemon not running")
_PATIENCE = 30

importing: str | None = None  # the module that an `at` job is importing just now


class AtError(LooperError):
    """`at` is missing, stopped or refused the job. The task itself is stored.

    Attributes:
        task_id: The task's id. Any `TaskWorker` will still run it.
    """

    task_id: int


@dataclass(frozen=True)
class Job:
    """What a new process needs in order to run one task."""

    task_id: int
    name: str
    module: str
    url: str
    directory: str
    path: list[str]
    crashes: int = 0  # runs in a row that ended without deciding what comes next


def refuse_while_importing() -> None:
    if importing:
        raise ConfigError(
            f"importing {importing} calls offload(), so each at job would start another; "
            "move the call under `if __name__ == '__main__':`"
        )


def add(destination: Destination, task: Task, row: NewTask) -> int:
    """Store a task, and queue the job that will run it."""
    url, dialect = destination.bind.engine.url, dialect_for(destination.bind.engine)
    if single_connection(url) or any(option.startswith("looper_") for option in url.query):
        raise ConfigError("via='at' starts a process that needs a database URL; pass one as db")
    url = dialect.anchored(url)
    if destination.bind.dialect.is_async:
        raise ConfigError("via='at' needs a blocking driver; pass such a URL or Engine as db")
    if not dialect.in_process:
        _check_reachable(destination, resolve(url).engine)

    def work(connection: Connection) -> tuple[int, float]:
        number = store.add(connection, row)
        status = look_up(connection, number)  # for a key's twin, the time is the twin's
        return number, seconds_until(connection, status.run_at if status else None)

    number, wait = destination.run(work)
    text = url.render_as_string(hide_password=False)
    directory, path = _surroundings()
    if task.home.root:
        path.append(task.home.root)
    job = Job(number, task.name, task.home.module, text, directory, path)
    submit(job, time.time() + wait)
    return number


def _surroundings() -> tuple[str, list[str]]:
    """The job's directory and `sys.path`."""
    try:
        return os.getcwd(), [os.path.abspath(entry) for entry in sys.path]
    except FileNotFoundError:  # the directory was deleted, as an old release's is after a deploy
        return "/", [entry for entry in sys.path if os.path.isabs(entry)]


def seconds_until(connection: Connection, moment: datetime | None) -> float:
    """On the database's clock, which may not be this machine's."""
    return (moment - store.now(connection)).total_seconds() if moment else 0


def _check_reachable(destination: Destination, by_url: Engine) -> None:
    """The job gets only the URL, and none of an engine's `connect_args` or other options."""
    destination.run(creation.provide)
    try:
        absent = Destination(by_url).run(creation.missing)
        why = "it leads to another schema" if absent else None
    except DBAPIError as error:
        why = reason(error)
    if why:
        raise ConfigError(
            f"via='at' starts a process that connects by the URL alone, which fails ({why}); "
            "put the engine's connection options in its URL"
        )


def submit(job: Job, when: float) -> str:
    """Queue `job` for the minute in which `when` falls, and return its number in `atq`."""
    # The job goes to Python on standard input, as one line that no shell expands or `ps` shows.
    zone = f"TZ={shlex.quote(os.environ['TZ'])}" if "TZ" in os.environ else "unset TZ"
    script = (
        f"{zone}\nexec {shlex.join([sys.executable, '-c', _START])} <<'END'\n"
        f"{json.dumps(asdict(job))}\nEND\n"
    )
    stamp = ["-t", time.strftime("%Y%m%d%H%M", time.gmtime(when))]
    # `at` refuses a minute that has begun, and one may begin before it looks at the clock.
    if when // 60 <= (time.time() + 2) // 60:
        stamp = ["now"]
    try:
        done = _run(["at", *stamp], script)
    except FileNotFoundError:
        problem = "the `at` program is not installed; install it (apt install at)"
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = f"`at` failed ({log.summary(error)})"
    else:
        queued = re.search(r"^job (\S+) at ", done.stderr, re.M)
        if done.returncode or not queued:
            problem = f"`at` refused the job ({log.clean(done.stderr.strip())})"
        elif any(words in done.stderr for words in _NO_DAEMON):  # `at` exits 0 all the same
            problem = "atd is not running; start it (systemctl start atd), and it will run the job"
        else:
            return queued[1]
    failure = AtError(f"task {job.task_id} is stored, and a TaskWorker can run it, but {problem}")
    failure.task_id = job.task_id
    raise failure


def cancel(number: str) -> None:
    _run(["atrm", number], "")


def _run(command: list[str], script: str) -> subprocess.CompletedProcess[str]:
    # In UTC, since `at` reads a time in the caller's zone, where one hour a year comes twice.
    # From the root, since a job whose directory has gone would end before it could say so.
    return subprocess.run(
        command,
        input=script,
        env=os.environ | {"TZ": "UTC0"},
        cwd="/",
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_PATIENCE,
    )
