"""Where `claim.session` gets its connection: from the engine's pool, if that is safe."""

import asyncio
import contextlib

from sqlalchemy import Connection, Engine, Pool, SingletonThreadPool, StaticPool
from sqlalchemy.exc import DBAPIError

from looper.db import internals
from looper.db.bridge import on_loop, running_loop
from looper.db.dialects import dialect_for
from looper.db.resolve import is_owned
from looper.errors import LooperError


class Checkout:
    """Owns the pools that stand in for the engine's.

    Args:
        loop: An event loop of Looper's. The engine's pool may hold connections of another.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._loop = loop
        self._copies: dict[Pool, Pool] = {}

    def connect(self, engine: Engine) -> Connection:
        if (pool := self._pool_for(engine)) is engine.pool:
            return engine.connect()
        try:
            return internals.connection_over(engine, pool.connect())
        except dialect_for(engine).connect_errors() as error:
            raise DBAPIError.instance(None, None, error, Exception, True) from None

    def _pool_for(self, engine: Engine) -> Pool:
        if isinstance(engine.pool, StaticPool | SingletonThreadPool):
            return internals.unpooled(engine)  # others would be in the same transaction
        if self._loop is not None and running_loop() is self._loop:
            if engine.pool not in self._copies:
                self._copies[engine.pool] = engine.pool.recreate()
            return self._copies[engine.pool]
        if engine.dialect.is_async and is_owned(engine):
            return internals.unpooled(engine)  # no one would dispose of it as this loop ends
        return engine.pool

    def close(self) -> None:
        with contextlib.suppress(LooperError):
            for pool in self._copies.values():
                assert self._loop
                on_loop(self._loop, pool.dispose)
