"""The calls that store and follow tasks, to be awaited."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from looper import aio
from looper.db.dialects import dialect_for
from looper.db.internals import greenlet_spawn
from looper.db.resolve import Database, single_connection
from looper.tasks import offloading, status
from looper.tasks.destination import Resolved

P = ParamSpec("P")
T = TypeVar("T")


def _awaitable(
    function: Callable[Concatenate[Database, P], T],
) -> Callable[Concatenate[Database, P], Coroutine[Any, Any, T]]:
    async def call(db: Database, /, *args: P.args, **kwargs: P.kwargs) -> T:
        resolved = Resolved.of(db)
        bind = resolved.bind
        work = functools.partial(function, cast(Database, resolved), *args, **kwargs)
        # Not the caller's Session or Connection, which may belong to the caller's task.
        if (
            bind.dialect.is_async
            and not resolved.is_callers
            and dialect_for(bind.engine).in_process
        ):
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
