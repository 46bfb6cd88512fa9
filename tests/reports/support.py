import contextlib

from looper import Backoff, Outbox, next_for_delivery

MAILINGS = Outbox("mailings", backoff=Backoff(first=600))


def fail_with(db, *errors, outbox=MAILINGS):
    """Have the next rows end with these."""
    claims = next_for_delivery(db.engine, outbox, limit=len(errors))[:]
    for claim, error in zip(claims, errors, strict=True):
        with contextlib.suppress(Exception), claim:
            raise error
