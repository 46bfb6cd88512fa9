"""Claim due rows, in one short transaction."""

import contextlib
import functools
from collections.abc import Callable

from sqlalchemy.exc import DataError, DBAPIError

from looper.db.dialects.base.ops import Room
from looper.db.transaction import Transaction
from looper.ledger.draft import ClaimedBatch, Demand, Draft, Witness
from looper.ledger.grace import TurnsOwed
from looper.ledger.salvage import ROW_TROUBLE, Salvage
from looper.ledger.search import Search
from looper.ledger.sql import Sql


def claim_batch(
    search: Search, demand: Demand, abandon: Callable[[ClaimedBatch], None]
) -> ClaimedBatch:
    """Claim and load rows. `abandon` is given those that may be held though the claim failed."""
    transact = functools.partial(_transact, search, abandon)
    try:
        search.prepare(demand.deadline)
        if demand.suspect:  # it may kill whoever loads it
            return Salvage(search, transact, abandon).claim_bare(demand)
        try:
            return transact(demand, None).freeze()
        except ROW_TROUBLE as error:
            return Salvage(search, transact, abandon).claim_after(error, demand)
    except DBAPIError:
        search.ledger.transactor.cut_offs += 1
        search.retries.grace.claim_ends(failed=True)
        raise


def _transact(
    search: Search, abandon: Callable[[ClaimedBatch], None], demand: Demand, bare: Sql | None
) -> Draft:
    ledger = search.ledger
    drafts: list[Draft] = []

    def claim(tx: Transaction) -> Draft:
        if drafts:
            search.rewind()
        if demand.wait_for_turn:
            ledger.clock.now(tx, within=0)  # drivers begin only with a first statement
            demand.wait_for_turn()
        search.retries.grace.claim_begins(thorough=demand.thorough)
        draft = Draft(bare or ledger.sql, Room(demand.rows, demand.bytes))
        drafts.append(draft)
        with contextlib.nullcontext() if bare else draft.sql.ops.sparing_memory(tx):
            # Not held over the load and the commit, which the next claim may overlap.
            with search.lock:
                search.fill(tx, draft, demand)
            demand.on_chosen()
            if draft.keys and not bare:
                draft.load(tx)
        if draft.keys and ledger.sql.identity.recycles:
            draft.witness = _witness(tx, draft.sql)
        draft.complete = True
        return draft

    committed = None
    try:
        while committed is None:
            with contextlib.suppress(TurnsOwed):
                committed = ledger.run(claim, demand.deadline)
        search.retries.grace.claim_ends(failed=False)
        return committed
    finally:
        if committed is None:
            search.rewind()
        for draft in drafts:
            if draft is not committed and draft.complete and draft.keys:
                abandon(draft.freeze())  # its commit may have landed, and the reply been lost


def _witness(tx: Transaction, sql: Sql) -> Witness | None:
    query = f"SELECT {sql.identity.witness} FROM {sql.table} ORDER BY {sql.key_columns[0]} DESC"
    with contextlib.suppress(DataError), sql.ops.sparing_memory(tx):  # it may be oversize
        (row,) = tx.rows(f"{query} LIMIT 1")
        return Witness(*row)
    return None
