"""Claim due rows, in one short transaction."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from sqlalchemy.exc import DataError, DBAPIError

from looper.db import scope
from looper.db.dialects.base.ops import OVERSIZE, Oversize, Room
from looper.db.errors import Busy, HungUp, Outdated, reason
from looper.db.transaction import ORDINARY, Deadline, Transaction
from looper.errors import GiveUp
from looper.ledger.draft import ClaimedBatch, Draft, Witness
from looper.ledger.existing import claim_existing
from looper.ledger.ledger import Ledger
from looper.ledger.search import Search
from looper.ledger.sql import Sql
from looper.table.rows import UnreadableRow


@dataclass(frozen=True)
class Demand:
    """What a caller wants of one claim.

    Attributes:
        thorough: An empty claim must mean that no row is free anywhere.
        suspect: Claim the first of the suspects, by itself, in place of searching.
        on_chosen: Called once the rows are chosen, before they are loaded and committed.
    """

    rows: int
    bytes: float = math.inf
    thorough: bool = False
    suspect: bool = False
    deadline: Deadline = ORDINARY
    on_chosen: Callable[[], object] = bool


def claim_batch(
    search: Search, demand: Demand, abandon: Callable[[ClaimedBatch], None]
) -> ClaimedBatch:
    """Claim and load rows. `abandon` is given those that may be held though the claim failed."""
    ledger = search.ledger
    try:
        ledger.notice_changes(demand.deadline)
        # A suspect may kill whoever loads it.
        for smaller in () if demand.suspect else _halves(demand):
            try:
                return _transact(search, smaller, abandon, None).freeze()
            except Oversize:
                break
            except (DBAPIError, MemoryError) as error:
                if isinstance(error, HungUp) or not _is_working(ledger, demand.deadline):
                    raise
        return _claim_bare(search, demand, abandon)
    except DBAPIError:
        search.retries.note_outage()
        raise


def _halves(demand: Demand) -> Iterator[Demand]:
    """What to ask for in turn while the cause of a failure is in some row."""
    yield demand  # twice, as once could be chance
    while demand.rows:
        yield demand
        demand = replace(demand, rows=demand.rows // 2)


def _is_working(ledger: Ledger, deadline: Deadline) -> bool:
    try:
        ledger.run(ledger.check_privileges, deadline)
    except (DBAPIError, Busy):
        return False
    return True


def _transact(
    search: Search, demand: Demand, abandon: Callable[[ClaimedBatch], None], bare: Sql | None
) -> Draft:
    ledger = search.ledger
    drafts: list[Draft] = []

    def claim(tx: Transaction) -> Draft:
        if drafts:
            search.rewind()
        draft = Draft(bare or ledger.sql, Room(demand.rows, demand.bytes))
        drafts.append(draft)
        with contextlib.nullcontext() if bare else draft.sql.ops.sparing_memory(tx):
            # Not held over the load and the commit, which the next claim may overlap.
            with search.lock:
                _choose(search, tx, draft, demand)
            demand.on_chosen()
            if draft.keys and not bare:
                _load(tx, draft)
        if draft.keys and ledger.sql.identity.recycles:
            draft.witness = _witness(tx, draft.sql)
        draft.complete = True
        return draft

    committed = None
    try:
        committed = ledger.run(claim, demand.deadline)
        return committed
    finally:
        if committed is None:
            search.rewind()
        for draft in drafts:
            if draft is not committed and draft.complete and draft.keys:
                abandon(draft.freeze())  # its commit may have landed, and the reply been lost


def _choose(search: Search, tx: Transaction, draft: Draft, demand: Demand) -> None:
    if not demand.suspect:
        search.fill(tx, draft, thorough=demand.thorough)
    elif search.suspects:
        key = next(iter(search.suspects))
        draft.alone = search.suspects.pop(key)
        draft.keys += claim_existing(search.ledger, tx, draft, [key], None)


def _load(tx: Transaction, draft: Draft) -> None:
    if unread := draft.keys[len(draft.rows) :]:
        target = draft.sql.target
        rows = target.rows.load(tx, unread)
        hidden = scope.current().filters_queries and UnreadableRow in map(type, rows)
        if hidden and target.definition_now(tx) != target.definition:
            raise Outdated("the Session's criteria have changed")
        draft.rows += rows


def _witness(tx: Transaction, sql: Sql) -> Witness | None:
    query = f"SELECT {sql.identity.witness} FROM {sql.table} ORDER BY {sql.key_columns[0]} DESC"
    with contextlib.suppress(DataError), sql.ops.sparing_memory(tx):  # it may be oversize
        (row,) = tx.rows(f"{query} LIMIT 1")
        return Witness(*row)
    return None


def _claim_bare(
    search: Search, demand: Demand, abandon: Callable[[ClaimedBatch], None]
) -> ClaimedBatch:
    """Claim one row without reading it, and load it only once its attempt has been counted."""
    ledger = search.ledger
    # A suspect's entry keeps its layout: only a row that is too large is known by a bare one.
    bare = ledger.sql if demand.suspect else Sql(ledger.target, ledger.clock.sql, bare=True)
    draft = _transact(search, replace(demand, rows=1), abandon, bare)
    if bare.bare:
        draft.size = OVERSIZE
        search.rewind()  # what was read ahead has not been measured
    if not draft.keys or (draft.doomed and bare.bare):
        draft.rows = [UnreadableRow("it was not loaded") for _ in draft.keys]
        return draft.freeze()
    try:
        _load_alone(ledger, draft, demand.deadline)
    except BaseException:
        abandon(draft.freeze())
        raise
    return draft.freeze()


def _load_alone(ledger: Ledger, draft: Draft, deadline: Deadline) -> None:
    for _ in range(2):  # once could be chance
        try:
            return ledger.run(lambda tx: _load(tx, draft), deadline)
        except (DBAPIError, MemoryError) as error:
            if isinstance(error, HungUp) or not _is_working(ledger, deadline):
                raise
            cause = f"the row can't be loaded, and may be too large for memory ({reason(error)})"
    draft.rows = [UnreadableRow(cause)]
    draft.doomed = {key: GiveUp(cause) for key in draft.keys}
