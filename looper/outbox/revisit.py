"""The long way to claim, for rows that have an entry already: retries, edits and dead holders."""

from collections import defaultdict

from looper import log
from looper.errors import GiveUp
from looper.outbox import identity
from looper.outbox.batch import Batch
from looper.outbox.dialects.base import Key
from looper.outbox.ledger import Entry, Ledger
from looper.outbox.link import Tx
from looper.outbox.outcomes import spec_for

# A row that was in hand at this many deaths in a row may be their cause. It is kept apart from
# other suspects, and its last attempt runs with nothing beside it.
SUSPECT = 2
DIED = "its process died, or was cut off from the database for longer than the lease"


def revisit(
    ledger: Ledger, tx: Tx, batch: Batch, keys: list[Key], suspects: dict[Key, bool] | None
) -> list[Key]:
    """Claim these rows if they are free, and return those won.

    A suspect is only noted in `suspects`, with whether its next attempt is its last. With None
    there, it is claimed too.
    """
    sql = ledger.sql
    locked = ledger.lock(tx, keys)
    keys = [key for key in keys if key in locked and locked[key][0] and locked[key][1] != 0]
    entries = ledger.entries(tx, keys) if keys else {}
    if _take_over(ledger, tx, entries):
        entries = ledger.entries(tx, keys)
    fresh, waiting = [], []
    for key in keys:
        entry = entries.get(key)
        if entry is None or (entry.token is None and _starts_afresh(entry)):
            fresh.append(key)
            continue
        if entry.token is None and entry.digest != entry.digest_now:
            ledger.note_edit(tx, key)
        if entry.token is None and entry.expired:
            if entry.deaths >= SUSPECT:
                most = spec_for(ledger.spec, ledger.rows.read(tx, key)).max_attempts
                if entry.deaths > SUSPECT and entry.attempts >= most:
                    batch.doomed[key] = GiveUp(f"{DIED}, {entry.deaths} times in a row")
                elif suspects is not None:
                    suspects[key] = entry.attempts + 1 >= most
                    continue
            waiting.append(key)
            batch.attempts[key] = entry.attempts + (key not in batch.doomed)
    lease = ledger.lease(batch.token)
    if fresh:
        tx.count(sql.forget, sql.many(fresh))
        tx.count(sql.insert, sql.many(fresh, **lease, **ledger.window(tx), unreadable=1))
        for key in fresh:
            if (old := entries.get(key)) and not old.moved:
                tx.count(sql.count_replacement, sql.one(key) | {"replaced": old.replaced + 1})
    if waiting:
        tx.count(sql.retake, sql.many(waiting, **lease))
    if fresh or waiting:
        entries = ledger.entries(tx, keys)
    earlier = set(batch.keys)
    won = [k for k in keys if k in entries and entries[k].token == batch.token and k not in earlier]
    for key in won:
        if locked[key][1] is None:
            name = ledger.spec.scheduled_at
            batch.doomed[key] = GiveUp(f"its {name} can't be read as a time; correct it")
    return won


def _take_over(ledger: Ledger, tx: Tx, entries: dict[Key, Entry]) -> bool:
    """Flag entries that have expired, and free those whose grace has too."""
    sql = ledger.sql
    expired = {k: e for k, e in entries.items() if e.token is not None and e.expired}
    own = ledger.held() if expired else {}
    flag: list[Key] = []
    evict: dict[int, list[Key]] = defaultdict(list)
    for key, entry in expired.items():
        if entry.token not in own:
            (evict[entry.deaths] if entry.flagged else flag).append(key)
    if flag:
        tx.count(sql.flag, sql.many(flag, grace=ledger.grace))
    for deaths, keys in evict.items():
        # Only a row that keeps killing its process is made to wait.
        delay = ledger.spec.backoff.delay(deaths - SUSPECT) if deaths > SUSPECT else 0
        if count := tx.count(sql.evict, sql.many(keys, delay=delay, error=DIED)):
            key = ledger.rows.public_key(keys[0])
            log.warning("rows.recovered", table=ledger.label, count=count, first_key=key)
    return bool(evict)


def _starts_afresh(entry: Entry) -> bool:
    # Ever less readily, or code that notes each failure in the row would have it run for ever.
    return entry.moved or (
        entry.replaced < identity.MOST_REPLACEMENTS
        and identity.replaced(entry.digest, entry.digest_now, suspicious=not entry.replaced)
    )
