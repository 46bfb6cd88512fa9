"""What a delivery's span says. It has the row's key, and none of its contents."""

from collections.abc import Sequence

from looper.db.types import Key, UserRow
from looper.ledger.ledger import Ledger
from looper.tracing import ConsumerSpan


def span_for(ledger: Ledger, keys: Sequence[Key], row: UserRow, attempt: int) -> ConsumerSpan:
    attributes: dict[str, str | int] = {"looper.attempt": attempt}
    task, producer = ledger.spec.origin_of(row)
    if task:
        attributes["looper.task"] = task
    if len(keys) == 1:
        attributes["messaging.message.id"] = str(ledger.public_key(keys[0]))
    else:
        attributes["messaging.batch.message_count"] = len(keys)
    return ConsumerSpan(ledger.label, attributes, producer)
