"""`next_for_delivery`: claim rows from inside a job that you already have."""

import contextlib
import functools
import os
import threading
from typing import Any, TypeVar, overload

from sqlalchemy import Engine, Row, Table, event

from looper import options
from looper.errors import LooperError
from looper.outbox.claim import Claim, Ticket, issue
from looper.outbox.engines import Database, resolve, single_connection
from looper.outbox.keeper import Keeper
from looper.outbox.ledger import Ledger
from looper.outbox.lending import Claims, collect_garbage, give_back_left_behind
from looper.outbox.link import Busy
from looper.outbox.private import link_to
from looper.outbox.spec import Spec

R = TypeVar("R")

MAX_LIMIT = 10_000
_REMEMBERED = 64
_keepers: dict[tuple[object, ...], Keeper] = {}
_locks: dict[int, threading.Lock] = {}


@overload
def next_for_delivery(db: Database, table: Spec[R] | type[R], *, limit: int = 1) -> Claims[R]: ...
@overload
def next_for_delivery(db: Database, table: str | Table, *, limit: int = 1) -> Claims[Row[Any]]: ...
def next_for_delivery(db: Database, table: Any, *, limit: int = 1) -> Claims[Any]:
    """Claim rows that are due and not yet delivered, oldest first.

    Looper uses its own short transactions, and never commits or rolls back the caller's.

    Args:
        db: A URL, Engine, Session, sessionmaker or scoped_session, or a function returning one.
        table: A name, a `Table`, an ORM class or an `Outbox`.
        limit: The most rows to claim, up to 10,000.

    Returns:
        A list of `Claim`s. It is empty only if no due row is free.
    """
    options.count("limit", limit, most=MAX_LIMIT)
    try:
        return take(_keeper(db, table), limit)
    except Busy as error:
        raise LooperError(
            f"the database stayed locked ({error}); if this program has a transaction "
            "open, commit it before calling next_for_delivery"
        ) from None


def take(keeper: Keeper, limit: int) -> Claims[Any]:
    claimer = keeper.claimer
    give_back_left_behind(keeper)
    with contextlib.suppress(Busy):
        claimer.tidy(wait=0)
    while True:
        if keeper.dropped:
            keeper.sync()
        suspect = bool(claimer.suspects)
        batch = claimer.claim_suspect() if suspect else claimer.claim(limit, thorough=True)
        keeper.outage.passed("claim")
        claims: Claims[Any] = Claims(Claim(Ticket(*stub)) for stub in issue(keeper, batch))
        if len(claims) < len(batch.keys):
            keeper.sync()
        if claimer.suspects and not suspect:
            # A script that makes one call and exits would never get round to them.
            for claim in claims[:]:
                claim.release()
        elif claims or not (batch.keys or suspect or keeper.dropped):
            return claims


def _keeper(db: Database, table: Any) -> Keeper:
    spec = table if isinstance(table, Spec) else _default_spec(table)
    engine = resolve(db, spec).engine
    # In-memory SQLite may be a different database on each thread.
    thread = threading.current_thread() if single_connection(engine.url) else None
    key = (os.getpid(), engine, thread, spec.signature())
    if (keeper := _keepers.get(key)) is None:
        with _locks.setdefault(os.getpid(), threading.Lock()):
            if (keeper := _keepers.get(key)) is None:
                keeper = _keepers[key] = Keeper(Ledger(link_to(engine, spec), spec))
                keeper.on_unused = collect_garbage
                if not event.contains(engine, "engine_disposed", _forget):
                    event.listen(engine, "engine_disposed", _forget)
                for oldest in list(_keepers)[:-_REMEMBERED]:
                    del _keepers[oldest]
    return keeper


def _default_spec(table: Any) -> Spec[Any]:
    return _remembered_spec(table) if isinstance(table, str | Table | type) else Spec(table)


_remembered_spec = functools.lru_cache(maxsize=_REMEMBERED)(Spec)


def _forget(engine: Engine) -> None:
    for key in list(_keepers):
        if key[:2] == (os.getpid(), engine) and (keeper := _keepers.pop(key, None)):
            keeper.ledger.link.close()
