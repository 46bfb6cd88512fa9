"""Engines for the databases in Django's settings."""

import contextlib
import functools
import weakref
from typing import Any

from django import db as django_db
from django.core import mail
from django.db import connections
from sqlalchemy import URL, Engine, NullPool, create_engine

from looper.db.resolve import BORROWED, owned
from looper.django import upkeep
from looper.django.backends import Wrapper, backend_of
from looper.errors import ConfigError

_ALIAS = "looper_alias"

# For each of Django's connections: the driver's connection that it had, and an engine on that.
_borrowed: weakref.WeakKeyDictionary[Wrapper, tuple[object, Engine]] = weakref.WeakKeyDictionary()


def engine_for(wrapper: Wrapper) -> Engine:
    in_test = any(block._from_testcase for block in wrapper.atomic_blocks)
    if in_test or backend_of(wrapper).is_in_memory():
        return borrow(wrapper)
    # The test runner gives `mail` an outbox. A pooled connection would keep it from dropping its
    # database at the end.
    return _engine(_url(wrapper), pooled=not hasattr(mail, "outbox"))


def wrapper_for(alias: str) -> Wrapper:
    """This thread's Django connection."""
    if alias not in connections.settings:
        raise ConfigError(
            f"there is no database {alias!r} in DATABASES; use one of: {', '.join(connections)}"
        )
    return connections[alias]


def alias_of(engine: Engine) -> str:
    if _ALIAS not in engine.url.query:
        raise ConfigError("a Django model needs Django's database; pass looper.django.database()")
    return str(engine.url.query[_ALIAS])


def _url(wrapper: Wrapper) -> URL:
    return backend_of(wrapper).url().update_query_dict({_ALIAS: wrapper.alias})


@functools.cache
def _engine(url: URL, *, pooled: bool) -> Engine:
    pool: dict[str, object] = {"max_overflow": -1} if pooled else {"poolclass": NullPool}
    connect = functools.partial(_connect, str(url.query[_ALIAS]))
    return owned(
        create_engine(url, creator=connect, hide_parameters=True, pool_pre_ping=pooled, **pool)
    )


def _connect(alias: str) -> Any:
    """A driver connection that has had Django's set-up: its options, role, zone and signal."""
    wrapper = connections.create_connection(alias)
    wrapper.settings_dict = settings = upkeep.without_pool(wrapper.settings_dict)
    settings["AUTOCOMMIT"] = True
    backend = backend_of(wrapper)
    backend.before_connecting()
    try:
        wrapper.connect()
        wrapper.set_autocommit(False)
    except django_db.Error as error:
        wrapper.close()
        raise (error.__cause__ or error) from None  # the driver's own, which Looper can read
    backend.after_connecting()
    return wrapper.connection


def borrow(wrapper: Wrapper) -> Engine:
    """An engine on Django's own connection, inside whatever transaction that has open."""
    wrapper.ensure_connection()
    lent, engine = _borrowed.get(wrapper, (None, None))
    if engine is None or lent is not wrapper.connection:
        url, connection = _url(wrapper).update_query_dict({BORROWED: "1"}), _Borrowed(wrapper)
        # Not the engine that create_engine makes, which would reconfigure the connection.
        dialect = create_engine(url, **backend_of(wrapper).borrowing_options).dialect
        engine = Engine(NullPool(lambda: connection), dialect, url, hide_parameters=True)
        with engine.connect() as first:
            dialect.initialize(first)
        _borrowed[wrapper] = wrapper.connection, engine
    return engine


class _Borrowed:
    """A driver connection that can't be closed, and can't end a transaction of Django's."""

    def __init__(self, wrapper: Wrapper) -> None:
        self._wrapper = weakref.proxy(wrapper)  # or its entry in `_borrowed` would keep it alive
        self._driver = wrapper.connection

    def __getattr__(self, name: str) -> Any:
        return getattr(self._driver, name)

    def cursor(self) -> Any:
        return backend_of(self._wrapper).lent_cursor(self._driver)

    def commit(self) -> None:
        if not self._wrapper.in_atomic_block:
            self._driver.commit()

    def rollback(self) -> None:
        # The pool also calls this for a connection that is collected after Django's.
        with contextlib.suppress(ReferenceError):
            if not self._wrapper.in_atomic_block:
                self._driver.rollback()

    def close(self) -> None:
        pass
