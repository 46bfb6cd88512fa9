"""`next_for_delivery`, and its claims, for `async with`."""

import asyncio
import contextvars
import math
import time
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, NoReturn, TypeVar, cast, overload

from sqlalchemy import Row, Table

from looper import aio
from looper.db import bridge
from looper.db.internals import greenlet_spawn
from looper.db.resolve import Database, single_connection
from looper.db.types import UserRow, Value
from looper.delivery import claim as blocking
from looper.delivery.attempt import Attempt
from looper.delivery.helper import Call
from looper.errors import LooperError
from looper.table.spec import Spec

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession

R = TypeVar("R")
T = TypeVar("T")


class Claim(blocking.Claim[R]):
    """As `looper.Claim`, but entered with `async with`.

    A cancellation inside the block fails the attempt, as any exception does. One that comes as
    the block ends is raised once the outcome has been written.
    """

    @property
    def session(self) -> "AsyncSession":  # type: ignore[override]
        """An AsyncSession whose writes commit together with the delivered mark, or not at all."""
        return cast("AsyncSession", super().session)

    def __enter__(self) -> NoReturn:
        raise LooperError("this claim is for an event loop; write `async with claim as row:`")

    async def __aenter__(self) -> R:
        await _prepare(self)
        return super().__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return await _leave(self, lambda: self.__exit__(kind, error, traceback))


class Claims(blocking.Claims[R]):
    """A list of claims. `async for` skips those whose row has stopped being due.

    `async with claims as rows:` runs them as one batch.
    """

    claim_class = Claim

    async def __aiter__(self) -> AsyncIterator[Claim[R]]:
        for claim in cast(list[Claim[R]], self[:]):
            attempt = claim._attempt
            is_fresh = attempt.is_fresh(time.monotonic())
            if claim.ready() if is_fresh else await _aside(attempt, claim.ready):
                yield claim

    def __enter__(self) -> NoReturn:
        raise LooperError("these claims are for an event loop; write `async with claims as rows:`")

    async def __aenter__(self) -> list[R]:
        if (whole := self._as_one()) is not None:
            await _prepare(whole)
        return self._enter(whole)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if self._batch is None:
            return self.__exit__(kind, error, traceback)
        return await _leave(self._batch, lambda: self.__exit__(kind, error, traceback))


@overload
async def next_for_delivery(
    db: Database, table: Spec[R] | type[R], *, limit: int = 1
) -> Claims[R]: ...
@overload
async def next_for_delivery(
    db: Database, table: str | Table, *, limit: int = 1
) -> Claims[Row[Value]]: ...
async def next_for_delivery(db: Database, table: object, *, limit: int = 1) -> Claims[UserRow]:
    """As `looper.next_for_delivery`. If it is cancelled, what it has claimed is given back."""
    call = Call(db, table, limit)
    claims = await _start(lambda: call.make(Claims), single_connection(call.engine.url))
    return cast(Claims[UserRow], claims)


def current_claim(row: UserRow = None) -> Claim[UserRow]:
    """`looper.current_claim`, typed for an async engine, where `session` is an AsyncSession."""
    return cast(Claim[UserRow], blocking.current_claim(row))


async def _prepare(claim: blocking.Claim[UserRow]) -> None:
    """Do the waiting that entering would do, which then finds none left."""
    attempt = claim._attempt
    if attempt.holder.source:
        await attempt.holder.source.before_async_attempt()
    if not attempt.may_start(time.monotonic()):
        await _aside(attempt, lambda: claim.ready() and attempt.prepare(math.inf))


async def _leave(claim: blocking.Claim[UserRow], end: Callable[[], bool]) -> bool:
    claim._leave_context()  # the thread has only a copy of it
    return await aio.to_the_end(_aside(claim._attempt, end))


def _aside(attempt: Attempt, function: Callable[[], T]) -> "asyncio.Future[T]":
    return _start(function, attempt.holder.ledger.transactor.borrowed)


def _start(function: Callable[[], T], shares_connection: bool) -> "asyncio.Future[T]":
    """Call it on a thread, unless it is to use the application's only connection."""
    variables = contextvars.copy_context()
    variables.run(bridge.home.set, asyncio.get_running_loop())
    if shares_connection:
        return asyncio.create_task(greenlet_spawn(function), context=variables)
    return variables.run(aio.on_thread, function)
