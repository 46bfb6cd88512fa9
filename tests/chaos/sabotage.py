"""Break Looper, to show that the checks can fail. Nothing else here knows its internals."""

from looper.delivery import attempt, leases, session
from looper.ledger import write
from looper.ledger.flow.store import Store
from looper.ledger.flow.usage import Usage
from looper.ledger.outcome import DELIVERED


def renewal():
    leases.renew = lambda *_: None


def fencing():
    write_outcomes = session.write_outcomes

    def never_lost(*args, **kwargs):
        result = write_outcomes(*args, **kwargs)
        result.lost.clear()
        return result

    session.write_outcomes = never_lost


def failures():
    """A row that failed is marked."""
    decide = write._Plan.decide
    write._Plan.decide = lambda plan, entry, _outcome, grant: decide(plan, entry, DELIVERED, grant)


def entries():
    """A row that failed loses its entry."""
    write._Plan._put_back = lambda plan, entry, _outcome: plan._forgotten.append(entry.key)


def parking():
    """A row that is parked keeps its status."""
    put_back = write._Plan._put_back

    def leave_status(plan, entry, outcome):
        put_back(plan, entry, outcome)
        plan._failed.clear()

    write._Plan._put_back = leave_status


def limits():
    """Each worker takes the limits to be its own."""
    running = Usage.running
    Usage.running = lambda usage, group=None, with_own=True: with_own and running(usage, group)


def gates():
    """On Galera, the gates are only locked, as is enough on one server."""
    Store.stamp_gates = lambda *_: None


def turns():
    """The rest of a run goes on after a failure."""
    attempt.Attempt._end_turn = lambda _attempt: None
