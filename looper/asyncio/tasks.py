"""The calls that store and follow tasks, to be awaited."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import URL, Connection, Engine

from looper import aio
from looper.db.bridge import synchronous
from looper.db.dialects import dialect_for
from looper.db.internals import greenlet_spawn
from looper.db.resolve import Database, resolve, single_connection
from looper.tasks import offloading, status
from looper.tasks.schema import outbox

P = ParamSpec("P")
T = TypeVar("T")


def _has_one_writer(engine: Engine, given: object) -> bool:
    """A Session is left out, as it may belong to the caller's task."""
    return dialect_for(engine).in_process and isinstance(given, Engine | URL | str)


def _awaitable(
    function: Callable[Concatenate[Database, P], T],
) -> Callable[Concatenate[Database, P], Coroutine[Any, Any, T]]:
    async def call(db: Database, /, *args: P.args, **kwargs: P.kwargs) -> T:
        work = functools.partial(function, db, *args, **kwargs)
        found = synchronous(db)
        bind = found if isinstance(found, Engine | Connection) else resolve(found, outbox)
        if bind.dialect.is_async and isinstance(bind, Engine) and _has_one_writer(bind, found):
            # Cut short, it could leave the database's one write lock taken.
            return await aio.to_the_end(asyncio.create_task(greenlet_spawn(work)))
        if bind.dialect.is_async or single_connection(bind.engine.url):
            return await greenlet_spawn(work)
        # To the end, as the thread may be using the caller's Session.
        return await aio.to_the_end(aio.on_thread(work))

    functools.update_wrapper(call, function, assigned=("__name__", "__qualname__", "__doc__"))
    return call


offload = _awaitable(offloading.offload)
offload_many = _awaitable(offloading.offload_many)
task_status = _awaitable(status.task_status)
cancel = _awaitable(status.cancel)
