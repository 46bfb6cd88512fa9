"""The few ways in which tests reach past Looper's public names."""

import functools
import time

from looper.delivery import exits, holder
from looper.ledger.renew import renew as renew_in
from looper.outbox import inspect


def let_all_lapse():
    """Record what has finished, and stop renewing the rest, as if this process had died."""
    for each in list(exits.active):
        if each.leases:
            each.sync()
        else:  # woken after every test, its threads would never end, and hundreds would pile up
            each.recorder.work(wait=0)
        each.recorder.failures.log_counts(now=True)  # or they would turn up in the next test's log
        each.leases.let_lapse()


def ledger_of(claim):
    return claim._attempt.holder.ledger


def renew(claim):
    ledger, held = ledger_of(claim), {claim._attempt.lease.token: [claim.key]}
    ledger.run(functools.partial(renew_in, ledger, held))


def target_of(outbox, engine):
    """What Looper makes of a table, with its DDL."""
    return inspect(outbox, engine, lambda ledger, tx: ledger.target)


def note_polls():
    """Returns a list that gets the time at which each of this process's claims begins."""
    polls, claim = [], holder.Holder.claim

    def noted(self, demand):
        polls.append(time.monotonic())
        return claim(self, demand)

    holder.Holder.claim = noted
    return polls


def finish_together(claims):
    """Record claims of one call as delivered in one set, as a worker does."""
    attempts = [claim._attempt for claim in claims]
    assert all(attempt.start() for attempt in attempts)
    attempts[0].lease.delivered += [attempt.key for attempt in attempts[1:]]
    attempts[0].finish(None)
    attempts[0].holder.sync()
