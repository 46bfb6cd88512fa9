"""`next_for_delivery`: claim rows from inside a job that you already have."""

import contextlib
import functools
import math
import threading
import time
from typing import TypeVar, overload

from sqlalchemy import Engine, Row, Table, event

from looper import forks, options
from looper.db import scope
from looper.db.connect import transactor_for
from looper.db.errors import Busy
from looper.db.resolve import Database, resolve, single_connection, unwrap
from looper.db.scope import Scope
from looper.db.transaction import Deadline
from looper.db.types import UserRow, Value
from looper.delivery.attempt import Attempt
from looper.delivery.claim import Claims
from looper.delivery.holder import Holder
from looper.errors import LooperError
from looper.ledger.admission import Capacity
from looper.ledger.draft import Demand
from looper.table.columns import declared_table
from looper.table.conditions import where_sql
from looper.table.spec import Spec

R = TypeVar("R")

MAX_LIMIT = 10_000
_REMEMBERED = 1024
_NO_WAIT = Deadline(lock_wait=0)


@overload
def next_for_delivery(db: Database, table: Spec[R] | type[R], *, limit: int = 1) -> Claims[R]: ...
@overload
def next_for_delivery(
    db: Database, table: str | Table, *, limit: int = 1
) -> Claims[Row[Value]]: ...
def next_for_delivery(db: Database, table: object, *, limit: int = 1) -> Claims[UserRow]:
    """Claim rows that are due and not yet delivered, oldest first.

    Looper uses its own short transactions, and never commits or rolls back the caller's.

    Args:
        db: A URL, Engine, Session, sessionmaker or scoped_session, or a function returning one.
        table: A name, a `Table`, an ORM class or an `Outbox`.
        limit: The most rows to claim, up to 10,000.

    Returns:
        A list of `Claim`s. It is empty only if no due row is free, or none may start. For a
        rate, it first waits up to a `lease`.
    """
    return Call(db, table, limit).make(Claims)


class Call:
    """One call of the helper. It is set up where the caller is, and can be made on any thread."""

    def __init__(self, db: Database, table: object, limit: int) -> None:
        self._db, self._limit = db, options.count("limit", limit, most=MAX_LIMIT)
        self._spec = spec = table if isinstance(table, Spec) else _default_spec(table)
        found = unwrap(db)
        self.engine = resolve(found, spec).engine
        self._scope = Scope.here(found, orm=spec.mapper is not None)
        if not (self._scope.filters_queries or self._scope.is_listening(self.engine)):
            self._scope = scope.PLAIN  # so that the outcomes of many calls can be written together

    def make(self, kind: type[Claims[UserRow]]) -> Claims[UserRow]:
        try:
            return self._scope.run(self._take, kind)
        except Busy as error:
            raise LooperError(
                f"the database stayed locked ({error}); if this program has a transaction "
                "open, commit it before calling next_for_delivery"
            ) from None

    def _take(self, kind: type[Claims[UserRow]]) -> Claims[UserRow]:
        return take(_holders.get(self._db, self.engine, self._spec), self._limit, kind)


def take(holder: Holder, limit: int, kind: type[Claims[UserRow]] = Claims) -> Claims[UserRow]:
    search = holder.search
    with contextlib.suppress(Busy):
        search.tidy(_NO_WAIT)
    groups = 1 if holder.lends_batches else math.inf
    capacity = Capacity(groups=groups, run=limit, rows_in_call=limit)
    wait_until = time.monotonic() + holder.ledger.spec.lease
    while True:
        if holder.gave_back:
            holder.sync()
        suspect = bool(search.suspects)
        batch, lease = holder.claim(
            Demand(limit, thorough=True, suspect=suspect, capacity=capacity)
        )
        holder.outage.passed("claim")
        claims = kind()
        claims.limit = limit
        for attempt in [Attempt(holder, lease, *row) for row in batch.items()]:
            if search.suspects and not suspect:
                attempt.give_back()  # a script that makes one call would never get round to them
            elif attempt.error is None:
                claims.append(kind.claim_class(attempt))
            elif attempt.start():
                attempt.finish(None)
                holder.gave_back = True
        more = batch.keys or batch.filled or search.suspects or suspect or holder.gave_back
        if not (claims or more) and batch.admission.paced_until <= wait_until:
            time.sleep(max(batch.admission.paced_until - time.monotonic(), 0))
        elif claims or not more:
            if holder.gave_back:
                holder.sync()
            return claims


class _NoOne:
    """The caller hears of each outcome from its own `with` block."""

    def recorded(self) -> None: ...

    def failed(self, row: UserRow, error: BaseException, parked: bool) -> None: ...

    def failed_later(self, error: BaseException, parked: bool) -> None: ...


class _Holders:
    """Owns a holder for each table that the process has claimed from lately."""

    def __init__(self) -> None:
        self.forget_all()

    def forget_all(self) -> None:
        self._holders: dict[tuple[object, ...], Holder] = {}
        self._lock = threading.Lock()

    def get(self, db: Database, engine: Engine, spec: Spec[UserRow]) -> Holder:
        key = (engine, spec.signature(), *_circumstances(engine, spec))
        if (holder := self._holders.get(key)) is None:
            with self._lock:
                holder = self._holders.get(key) or self._add(key, db, engine, spec)
        return holder

    def _add(
        self, key: tuple[object, ...], db: Database, engine: Engine, spec: Spec[UserRow]
    ) -> Holder:
        find_again = (lambda: resolve(db, spec).engine) if callable(db) else None
        holder = Holder(transactor_for(engine, spec.lease, find_again), spec, _NoOne(), lends=True)
        self._holders[key] = holder
        if not event.contains(engine, "engine_disposed", self.forget):
            event.listen(engine, "engine_disposed", self.forget)
        for oldest in list(self._holders)[:-_REMEMBERED]:
            del self._holders[oldest]
        return holder

    def forget(self, engine: Engine) -> None:
        for key in list(self._holders):
            if key[0] is engine:
                self._holders.pop(key, None)


def _circumstances(engine: Engine, spec: Spec[UserRow]) -> list[object]:
    """What else decides which rows a call means. The application may vary it from call to call."""
    surroundings = scope.current()
    found: list[object] = []
    if single_connection(engine.url):
        found.append(threading.current_thread())  # each may have its own database
    elif surroundings is not scope.PLAIN and surroundings.is_listening(engine):
        transactor = transactor_for(engine, spec.lease)
        found.append(transactor.run(transactor.dialect.catalog.namespace))
    if surroundings.filters_queries and spec.mapper and (table := declared_table(spec)) is not None:
        found.append(where_sql(spec, engine, table))
    return found


def _default_spec(table: UserRow) -> Spec[UserRow]:
    return _remembered_spec(table) if isinstance(table, str | Table | type) else Spec(table)


_remembered_spec = functools.lru_cache(maxsize=_REMEMBERED)(Spec)
_holders = _Holders()
forks.in_each_child(_holders.forget_all)
