"""Holds: what `Postpone(scope=...)` puts on a group, or on any outbox."""

import functools
import json
import math
import time
from collections.abc import Collection, Mapping, Sequence

from looper import log
from looper.db import tables
from looper.db.errors import Busy
from looper.db.transaction import ORDINARY, Transaction
from looper.db.types import Key, Value
from looper.errors import ConfigError
from looper.ledger.flow.store import FOR_EVER, FlowRow, Kind, Store
from looper.ledger.ledger import Ledger
from looper.ledger.outcome import Hold, Outcome

_LOOK_SECONDS, _TABLE_SECONDS = 0.1, 1
_LONGEST_LABEL = 200


class Holds:
    """Owns what this process knows of them. Most outboxes never have one, nor its table."""

    _changed_at = -math.inf  # when this process last paused or resumed an outbox

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._store = ledger, Store(ledger.sql)
        self.has_table = ledger.spec.gated
        self._forgotten_at = -math.inf
        self._seen = (-math.inf, -math.inf)  # when it last looked, and when the hold ended

    def forget(self) -> None:
        self._forgotten_at = time.monotonic()

    @classmethod
    def forget_all(cls) -> None:
        cls._changed_at = time.monotonic()

    def ends_at(self, tx: Transaction) -> float | None:
        """When a hold on the outbox ends, by the monotonic clock. It looks only now and then."""
        now, (looked_at, ends_at) = time.monotonic(), self._seen
        good_for = _LOOK_SECONDS if self.has_table else _TABLE_SECONDS
        if looked_at <= max(now - good_for, self._forgotten_at, Holds._changed_at):
            self.has_table = self.has_table or has_table(self._ledger, tx)
            rows = self._store.read(tx, [Kind.HOLD]) if self.has_table else []
            latest = max((row.ends_at for row in rows), default=None)
            ends_at = -math.inf if latest is None else now + latest - self._ledger.clock.now(tx)
            self._seen = now, ends_at
        return ends_at if ends_at > now else None

    def barred(
        self, tx: Transaction, keys: Collection[Key], groups: Mapping[Key, str]
    ) -> Collection[Key]:
        """Those of some claimed rows that are held, or have been moved to another group."""
        if self.ends_at(tx) is not None:
            return keys
        if not (keys and groups and self._ledger.spec.group_by):
            return ()
        sql = self._ledger.sql
        rows = self._store.read(tx, [Kind.GROUP_HOLD], {groups[key] for key in keys})
        held = {row.item for row in rows}
        query = f"SELECT {sql.ops.select_keys}, {sql.group} FROM {sql.ops.rows_by_key}"
        found = sql.keys.fold(tx.rows(query, sql.keys.bind(keys)))
        return [key for key, group in found if group != groups[key] or group in held]

    def provide(self, outcomes: Mapping[Key, Outcome]) -> dict[Key, Outcome]:
        """Create the table. Returns the outcomes, less their holds if this role may not."""
        ledger, exists = self._ledger, functools.partial(has_table, self._ledger)
        try:
            if not (ledger.spec.gated or ledger.run(exists)):
                tables.ensure(ledger.transactor, ledger.target.flow, ORDINARY)
                if not ledger.run(exists):
                    raise ConfigError(f"this role has no rights on {ledger.target.flow.name}")
        except (ConfigError, Busy) as error:
            log.error("hold.refused", table=ledger.label, error=str(error))
            return {
                key: each._replace(hold=None) if each.hold else each
                for key, each in outcomes.items()
            }
        return dict(outcomes)


def is_pause(opens_at: float) -> bool:
    """Whether a hold that ends at this time, on any clock, lasts until someone resumes."""
    return FOR_EVER / 2 < opens_at < math.inf


def has_table(ledger: Ledger, tx: Transaction) -> bool:
    catalog, flow = ledger.transactor.dialect.catalog, ledger.target.flow
    if ledger.transactor.nested:
        return catalog.has_table(tx.connection, flow.schema, flow.name)
    return catalog.may_read(tx, flow.schema, flow.name)


def write_holds(ledger: Ledger, tx: Transaction, holds: Mapping[Key, Hold]) -> None:
    """Hold the outbox, or the groups that these rows were claimed in."""
    sql, store, now = ledger.sql, Store(ledger.sql), ledger.clock.now(tx)
    ends = {
        key: now + hold.delay if hold.until is None else hold.until for key, hold in holds.items()
    }
    of_groups = {key for key, hold in holds.items() if hold.of_group and ledger.spec.group_by}
    rows = [FlowRow(store.own, Kind.HOLD, "", ends[key]) for key in holds.keys() - of_groups]
    if of_groups:
        values = ", ".join(map(sql.of_row, sql.target.table.grouping.values))
        query = (
            f"SELECT {sql.entry_keys}, group_id, {values} FROM {sql.ledger} _entry "
            f"WHERE {sql.keys.among(sql.entry_columns)} AND group_id IS NOT NULL"
        )
        for key, group, *shown in sql.keys.fold(tx.rows(query, sql.keys.bind(of_groups))):
            rows.append(
                FlowRow(store.own, Kind.GROUP_HOLD, group, ends[key], json.dumps(label(shown)))
            )
    store.extend(tx, rows)


def label(values: Sequence[Value]) -> str:
    """A group, as people are shown it."""
    texts = ["NULL" if v is None else v.hex() if isinstance(v, bytes) else str(v) for v in values]
    return ", ".join(texts)[:_LONGEST_LABEL]
