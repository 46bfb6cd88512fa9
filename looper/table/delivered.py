"""The ways to say that a row is done, other than by a time."""

from dataclasses import dataclass

from looper.db.types import Value
from looper.errors import ConfigError
from looper.table.names import ColumnName, name_of


@dataclass(frozen=True, init=False)
class Flag:
    """A delivered mark that is a flag or a status, not a time.

    Args:
        column: The column's name.
        pending: The value, or values, of a row that waits. By default 0, false or NULL. Looper
            writes the first when it makes a row pending again.
        done: The value to write. By default 1 or true.
        running: The value, or values, that your own code writes while it sends a row. Looper
            never writes it. It sets a row that it has claimed back to `pending` for a retry.
        failed: The value to write when a row is parked. A handler that leaves it there has parked
            the row. Setting the row back to `pending` starts it afresh.
    """

    column: str
    pending: tuple[Value, ...]
    done: Value
    running: tuple[Value, ...]
    failed: Value

    def __init__(
        self,
        column: ColumnName,
        *,
        pending: Value = False,
        done: Value = True,
        running: Value = (),
        failed: Value = None,
    ) -> None:
        pending, running = _several(pending), _several(running)
        if _is_several(done) or _is_several(failed):
            raise ConfigError("Looper writes Flag's done and failed, so each must be one value")
        if not pending or done in pending:
            raise ConfigError(
                "Flag needs a value for pending and another for done, "
                f"not {list(pending)!r} and {done!r}"
            )
        if any(value in (*pending, done, None) for value in running):
            raise ConfigError(
                f"Flag's running values must differ from pending, done and None, not {running!r}"
            )
        if failed is not None and failed in (*pending, done, *running):
            raise ConfigError(
                f"Flag's failed value must differ from pending, running and done, not {failed!r}"
            )
        name = name_of("Flag's column", column)
        vars(self).update(column=name, pending=pending, done=done, running=running, failed=failed)

    @property
    def can_stop_a_row(self) -> bool:
        """Whether a handler may write a value that keeps its row from counting as delivered."""
        return bool(self.running) or self.failed is not None


@dataclass(frozen=True)
class Delete:
    """A row is deleted once it is delivered, so every row in the table is pending."""


@dataclass(frozen=True)
class Clear:
    """A row's `scheduled_at` is set to NULL once it is delivered."""


Delivered = Flag | Delete | Clear


def _is_several(value: Value) -> bool:
    return isinstance(value, list | tuple | set | frozenset)


def _several(value: Value) -> tuple[Value, ...]:
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)  # or each process would have an order of its own
    return tuple(dict.fromkeys(value)) if _is_several(value) else (value,)
