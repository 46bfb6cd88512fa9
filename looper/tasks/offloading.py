"""`offload`: have a call made later, by another process."""

from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, Literal
from uuid import UUID

from looper import options
from looper.db.dialects.base.tasks import NewTask
from looper.db.resolve import Database
from looper.errors import ConfigError
from looper.options import Duration
from looper.tasks import arguments, store
from looper.tasks import at as unix_at
from looper.tasks.destination import Destination
from looper.tasks.registry import task_of
from looper.tasks.schema import MAX_NAME, lock_for

MAX_DELAY = 100 * 365 * 86400
_MAX_PRIORITY = 10**9


def offload(
    db: Database,
    function: Callable[..., Any],
    *,
    args: Sequence[Any] = (),
    kwargs: dict[str, Any] | None = None,
    at: datetime | None = None,
    delay: Duration | None = None,
    key: str | int | UUID | None = None,
    priority: int = 0,
    group: str | int | UUID | None = None,
    via: Literal["at"] | None = None,
) -> int:
    """Store a call for a `TaskWorker` to make, and return the task's id.

    Args:
        db: With a Session, scoped_session or Connection, the task joins its transaction, and
            is yours to commit. With a URL, Engine, sessionmaker or function, it is committed now.
            Django's `database()` joins an open `atomic()` block.
        function: A function marked `@task`.
        args: Its positional arguments. With `kwargs`, at most 1,000,000 bytes of JSON.
        kwargs: Its keyword arguments.
        at: Not before this time, which must have a time zone.
        delay: Not before this long from now.
        key: While a task of this function with this key is neither finished nor parked, store
            nothing, and return that task's id.
        priority: Among due tasks, or those of its group, a higher one goes first.
        group: Groups take turns. Up to 200 characters.
        via: `"at"` also asks Unix `at` to run the task, so that no worker need be running.

    Raises:
        AtError: `at` could not take the job. The task is stored all the same.
    """
    task = task_of(function)
    if key is not None and not isinstance(key, str | int | UUID):
        raise ConfigError(f"key must be text, an integer or a UUID, not {type(key).__name__}")
    if via not in (None, "at"):
        raise ConfigError(f"via must be 'at' or None, not {via!r}")
    packed = arguments.pack(task, args, {} if kwargs is None else kwargs)
    (packed,) = arguments.with_producer([packed])
    key_lock = None if key is None else lock_for(task.name, str(key))
    row = new_task(task.name, packed, key_lock, at, delay, priority, group)
    unix_at.refuse_while_importing()
    destination = Destination.joining(db)
    if via:
        return unix_at.add(destination, task, row)
    return destination.run(lambda connection: store.add(connection, row))


def offload_many(
    db: Database,
    function: Callable[..., Any],
    calls: Iterable[Sequence[Any] | dict[str, Any]],
    *,
    at: datetime | None = None,
    delay: Duration | None = None,
    priority: int = 0,
    group: str | int | UUID | None = None,
) -> list[int]:
    """Store many calls of one function, all or none, and return their ids in order.

    Args:
        db: As for `offload`, as are the options.
        function: A function marked `@task`.
        calls: For each, a tuple of positional arguments or a dict of keyword arguments. At most
            100,000 calls, and 100,000,000 bytes of JSON.
        at: For all of them, as are the options below.
        delay: Not before this long from now.
        priority: A higher one goes first.
        group: Groups take turns.
    """
    task = task_of(function)
    like = new_task(task.name, "", None, at, delay, priority, group)
    packed = arguments.with_producer(arguments.pack_many(task, calls))
    unix_at.refuse_while_importing()
    if not packed:
        return []
    destination = Destination.joining(db)
    return destination.run(lambda each: store.add_many(each, like, packed), as_one=True)


def new_task(
    name: str,
    packed: str,
    key_lock: str | None = None,
    at: object = None,
    delay: object = None,
    priority: object = 0,
    group: object = None,
) -> NewTask:
    """Check the options."""
    group_name = None if group is None else _group_name(group)
    when = _moment(at, delay), _seconds(delay)
    level = options.count("priority", priority, least=-_MAX_PRIORITY, most=_MAX_PRIORITY)
    return NewTask(name, packed, key_lock, *when, level, group_name)


def _group_name(group: object) -> str:
    name = str(group)
    if not (isinstance(group, str | int | UUID) and name.isprintable() and len(name) <= MAX_NAME):
        raise ConfigError(
            f"group must be an integer, a UUID or up to {MAX_NAME} printable characters, "
            f"not {repr(group)[:50]}"
        )
    return name


def _seconds(delay: object) -> float:
    if delay is None:
        return 0
    return options.seconds("delay", delay, least=-MAX_DELAY, most=MAX_DELAY)


def _moment(at: object, delay: object) -> datetime | None:
    if at is None:
        return None
    if delay is not None:
        raise ConfigError("pass either at= or delay=, not both")
    if not isinstance(at, datetime) or at.utcoffset() is None:
        raise ConfigError(
            f"at must be a datetime with a time zone, not {at!r}; "
            "write at.astimezone() for local time, or at.replace(tzinfo=UTC)"
        )
    if not 1970 < at.year < 3000:
        raise ConfigError(f"at must be in the years 1971 to 2999, not {at.year}")
    return at.astimezone(UTC)
