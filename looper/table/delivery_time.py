"""The column that gets the time of delivery, in its own form."""

import functools
from datetime import tzinfo

from sqlalchemy import TypeDecorator

from looper.db import instants
from looper.db.times import EpochTimes, Sampler
from looper.db.transaction import Transaction
from looper.db.types import Params, UserColumn, Value
from looper.errors import ConfigError
from looper.table.reflect import ReflectedTable

_TOO_SMALL = ("BOOLEAN", "BIT", "TINYINT", "SMALLINT", "MEDIUMINT", "ENUM")


class DeliveryTime:
    def __init__(
        self, table: ReflectedTable, tx: Transaction, column: UserColumn, zone: tzinfo | None
    ) -> None:
        self._name = column.name
        if (kind := type(column.type).__name__) in _TOO_SMALL:
            raise self.not_a_time(f"is {kind}, which can't hold a time")
        self.times = times = table.dialect.time_column(table.column(column), column, zone)
        sample = table.sampler(tx, column)
        self._refuse_other_values(sample)
        self.assignment = f"{table.dialect.quote(column.name)} = {times.mark_sql}"
        real_time = f"NOT v {times.zero}" if times.zero else "v <> ''"
        own_example = sample(real_time) if times.spelling else None
        declared = table.declared_type(column)
        declared = declared.impl_instance if isinstance(declared, TypeDecorator) else declared
        example = functools.partial(times.mark_example, own_example, declared)
        self._example = functools.lru_cache(maxsize=1, typed=True)(example)

    def params(self, now: float, scheduled_example: Value) -> Params:
        """The parameters of `assignment`."""
        return {"mark": self.times.mark(now, self._example(scheduled_example))}

    def _refuse_other_values(self, sample: Sampler) -> None:
        if self.times.holds_no_times(sample):
            raise self.not_a_time("holds text, and none of it is an ISO 8601 time")
        if isinstance(self.times, EpochTimes):
            small = sample(f"v BETWEEN 1 AND {instants.SMALL}")
            if isinstance(small, int):
                raise self.not_a_time(f"holds {small}, which is not a time")

    def not_a_time(self, evidence: str) -> ConfigError:
        name = self._name
        return ConfigError(
            f"column {name!r} {evidence}; for a flag, pass Outbox(delivered=Flag({name!r}))"
        )
