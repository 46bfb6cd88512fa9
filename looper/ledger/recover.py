"""Take rows from holders that have stopped renewing, and delete entries that have no use."""

from collections import defaultdict
from collections.abc import Sequence

from looper import log
from looper.db.transaction import Transaction
from looper.db.types import Key
from looper.ledger.entries import Entry, note_edits, update_entries
from looper.ledger.grace import Grace
from looper.ledger.ledger import Ledger
from looper.ledger.outcome import RELEASED
from looper.ledger.schema import IN_GRACE, STRANDED
from looper.ledger.sql import STOPPED, Sql, State
from looper.ledger.stranded import strand
from looper.ledger.unfinished import reset_flags

# A row that was in hand at this many deaths in a row may be their cause. It is kept apart from
# other suspects, and its last attempt runs with nothing beside it.
SUSPECT = 2
DIED = "its process died, or was cut off from the database for longer than the lease"


def recover_expired(ledger: Ledger, tx: Transaction, keys: Sequence[Key], grace: Grace) -> bool:
    """Flag entries that have expired, and free those whose grace has too.

    Returns whether it did either.
    """
    may_take_over = grace.may_take_over(tx)
    sql, own = ledger.sql, ledger.held()
    entries = ledger.entries(tx, sql.ops.lock(tx, keys)).values()
    expired = [e for e in entries if e.token is not None and e.token not in own and e.expired]
    # A renewal takes no row lock, so these writes look again at what it may just have changed.
    still = f"token IS NOT NULL AND held_until <= {sql.clock}"
    flag = f"flagged = {IN_GRACE}, held_until = {sql.clock} + :grace"
    unflagged = [entry.key for entry in expired if not entry.flagged]
    flagged = update_entries(
        sql, tx, unflagged, flag, f"flagged = 0 AND {still}", {"grace": grace.seconds()}
    )

    lapsed = [entry for entry in expired if entry.flagged and may_take_over]
    evict(ledger, tx, lapsed, f"flagged = {IN_GRACE} AND {still}")
    return bool(flagged or lapsed)


def is_ours(sql: Sql) -> str:
    """A condition on an entry: this outbox may run its row, or has to park it after a death."""
    stopped = f"_entry.token IS NOT NULL AND {sql.stopped} AND {sql.identity.own_stage}"
    return sql.of_row(f"{sql.claimable} OR ({stopped})")


def evict(ledger: Ledger, tx: Transaction, entries: Sequence[Entry], condition: str) -> None:
    """Free the entries of locked rows whose holder is dead, or counts as that."""
    sql = ledger.sql
    by_deaths: dict[int, list[Key]] = defaultdict(list)
    for entry in entries:
        by_deaths[entry.deaths].append(entry.key)
    values = (
        "token = NULL, flagged = 0, deaths = deaths + 1, error = :error, "
        f"held_until = {sql.clock} + :delay"
    )
    for deaths, dead in by_deaths.items():
        # Only a row that keeps killing its process is made to wait.
        delay = ledger.spec.backoff.delay(deaths - SUSPECT) if deaths > SUSPECT else 0
        params = {"delay": delay, "error": DIED}
        if count := update_entries(sql, tx, dead, values, condition, params):
            key = ledger.public_key(dead[0])
            log.warning("rows.recovered", table=ledger.label, count=count, first_key=key)
    if changed := [entry.key for entry in entries if entry.state in (State.RUNNING, *STOPPED)]:
        _deal_with_flags(ledger, tx, changed)


def _deal_with_flags(ledger: Ledger, tx: Transaction, keys: Sequence[Key]) -> None:
    """Park the rows whose flag has stopped them, and make those at `running` pending again."""
    # Read again, as a holder that has just renewed keeps its rows.
    freed = [entry for entry in ledger.entries(tx, keys).values() if entry.token is None]
    if waits := [strand(ledger, e, RELEASED, cause=DIED) for e in freed if e.state in STOPPED]:
        ledger.sql.ops.put_back(tx, waits)
    unfinished = [entry for entry in freed if entry.state == State.RUNNING]
    reset_flags(ledger, tx, [entry.key for entry in unfinished])
    note_edits(ledger.sql, tx, [entry.key for entry in unfinished if not entry.afresh])


def sweep(ledger: Ledger, tx: Transaction) -> bool:
    """Delete entries whose rows the application has deleted or marked. True if any were."""
    sql = ledger.sql
    # Long expired, so that a holder that is only late still finds its entry.
    unheld = f"(token IS NULL OR held_until < {sql.clock} - 3600)"
    cancelled = f"{sql.stopped} AND _entry.token IS NULL AND _entry.flagged <> {STRANDED}"
    over = f"{sql.identity.own_stage} AND ({sql.state} = {State.DONE} OR {cancelled})"
    # A row that a policy hides may be another tenant's.
    if_unseen = "1 = 0" if ledger.target.table.facts.hides_rows else "1 = 1"
    query = (
        f"SELECT {sql.entry_keys} FROM {sql.ledger} _entry "
        f"WHERE {unheld} AND coalesce({sql.of_row(over)}, {if_unseen}) LIMIT 1000"
    )
    keys = sql.keys.read(tx.rows(query))
    if keys:
        tx.write()
        delete = f"DELETE FROM {sql.ledger} WHERE {sql.ops.among_entries} AND {unheld}"
        tx.count(delete, sql.keys.bind(keys))
    return bool(keys)
