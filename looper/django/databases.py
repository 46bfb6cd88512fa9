"""`database()`: one of Django's databases, as a `db`."""

import contextlib
from collections.abc import Callable

from django.db import DEFAULT_DB_ALIAS
from sqlalchemy import Engine

from looper.db.resolve import Routed, Source
from looper.db.types import UserRow
from looper.django import upkeep
from looper.django.connections import borrow, engine_for, wrapper_for
from looper.errors import ConfigError

_orm_thread = upkeep.OrmThread()


class DjangoDatabase(Source):
    """What `database()` returns. It connects late, as the test runner swaps the settings."""

    def __init__(self, alias: str | None) -> None:
        self.alias = alias

    def engine(self, spec: Routed | None = None) -> Engine:
        return engine_for(wrapper_for(self.alias or getattr(spec, "alias", DEFAULT_DB_ALIAS)))

    def in_open_transaction(self) -> Engine | None:
        """An engine inside this thread's `atomic()` block, if there is one, for `offload`."""
        wrapper = wrapper_for(self.alias or DEFAULT_DB_ALIAS)
        return borrow(wrapper) if wrapper.in_atomic_block else None

    def atomically(
        self, deliver: Callable[[UserRow], object], engine: Engine
    ) -> Callable[[UserRow], object]:
        from looper.django.atomic import atomically  # SQLAlchemy's ORM is slow to import

        return atomically(deliver, engine)

    def handler_thread(self) -> contextlib.AbstractContextManager[None]:
        return upkeep.handler_thread()

    def before_attempt(self) -> None:
        upkeep.check_thread()

    async def before_async_attempt(self) -> None:
        await _orm_thread.check()

    def __repr__(self) -> str:
        return f"database({self.alias!r})"


def database(alias: str | None = None) -> DjangoDatabase:
    """A database from `settings.DATABASES`, to pass wherever Looper takes `db`.

    Looper opens connections of its own, made as Django makes them. Inside a `TestCase` it uses the
    test's connection instead, and so sees the test's rows.

    Args:
        alias: By default the database that the outbox's model is written to, else `"default"`.
    """
    if not isinstance(alias, str | None):
        raise ConfigError(f"database() takes an alias from DATABASES, not {alias!r}")
    return DjangoDatabase(alias)
