"""What a due row is waiting for: a hold, its group, a limit, or the rows ahead."""

from collections.abc import Iterator
from typing import NamedTuple

from looper.db.transaction import Transaction
from looper.db.types import Key, Params, Value
from looper.ledger.flow import usage
from looper.ledger.flow.holds import has_table, label
from looper.ledger.flow.store import FlowRow, Kind, Store
from looper.ledger.ledger import Ledger
from looper.ledger.standing import blocks, keeps_its_place
from looper.reports.rows import Standing
from looper.reports.sample import MOST_ROWS, count_up_to, pending_rows
from looper.table.limit import Limit

_READ_WHOLE = 50_000
_RATE_SECONDS = 0.5  # a rate that is booked less far ahead is not what holds a row up


class Hold(NamedTuple):
    """`limit` is None for a handler's hold, and `seconds` for a running limit."""

    of_group: bool
    limit: Limit | None
    seconds: float | None


class Place:
    """One due row's place in line.

    Attributes:
        group: Its group, as people are shown it, or None if the outbox has no `group_by`.
    """

    def __init__(self, ledger: Ledger, tx: Transaction, row: Standing) -> None:
        self._ledger, self._tx, self._row = ledger, tx, row
        self._sql = sql = ledger.sql
        table, schedule = ledger.target.table, ledger.target.schedule
        values = [sql.group, schedule.seconds if schedule else "0"]
        values += [*(rank.level for rank in table.ranks), *table.grouping.values]
        query = f"SELECT {', '.join(values)} FROM {sql.ops.rows_by_key}"
        self._group_id, self._seconds, *rest = tx.rows(query, sql.keys.bind([row.key]))[0]
        self._levels, group = rest[: len(table.ranks)], rest[len(table.ranks) :]
        self._pin = table.grouping.pin(tuple(group))
        self.group = label(group) if group else None
        self._flow = self._read_flow()

    def _read_flow(self) -> list[FlowRow]:
        if not has_table(self._ledger, self._tx):
            return []
        store = Store(self._sql)
        of_group = store.read(self._tx, [Kind.GROUP_HOLD, Kind.GROUP_RATE], [self._group_id])
        return store.read(self._tx, [Kind.HOLD, Kind.RATE, Kind.MEMBER]) + of_group

    def holds(self) -> Iterator[Hold]:
        """Handlers' holds, and then limits."""
        spec, now = self._ledger.spec, self._ledger.clock.now(self._tx)
        for row in self._flow:
            if row.kind in (Kind.HOLD, Kind.GROUP_HOLD):
                yield Hold(row.kind == Kind.GROUP_HOLD, None, row.ends_at - now)
        yield from self._full_limits()
        for row in self._flow:
            limit = {Kind.RATE: spec.limit, Kind.GROUP_RATE: spec.group_limit}.get(Kind(row.kind))
            if limit and limit.rate and row.ends_at - now > _RATE_SECONDS:
                yield Hold(row.kind == Kind.GROUP_RATE, limit, row.ends_at - now)

    def _full_limits(self) -> Iterator[Hold]:
        ledger, tx, store = self._ledger, self._tx, Store(self._sql)
        if not (ledger.exists and ledger.spec.counts_running and ledger.is_gated(tx)):
            return
        own = usage.own_holdings(tx, self._sql, ledger)
        for name, limit, group in (
            (store.of_group_limit, ledger.spec.group_limit, self._group_id),
            (store.of_limit, ledger.spec.limit, None),
        ):
            if limit and limit.running:
                holdings = own + self._of_other_tables(name)
                if usage.Usage(holdings, ledger.worker_id).running(group) >= limit.running:
                    yield Hold(group is not None, limit, None)

    def _of_other_tables(self, limit_name: str) -> list[usage.Holding]:
        sql, dialect, tx = self._sql, self._ledger.transactor.dialect, self._tx
        schema, own = sql.target.ledger.schema, sql.target.ledger.name
        return [
            holding
            for row in self._flow
            if (row.name, row.kind) == (limit_name, Kind.MEMBER) and row.item != own
            if dialect.catalog.has_table(tx.connection, schema, row.item)
            for holding in usage.others_holdings(tx, sql, row)
        ]

    def blocker(self) -> Key:
        """In order, the key of the row that its group is behind, or None."""
        ledger, sql = self._ledger, self._sql
        if not (ledger.spec.in_order and ledger.exists):
            return None
        params = ledger.window(self._tx) | dict(self._pin.params)
        running = f"token IS NOT NULL AND {sql.of_row(self._pin.condition)}"
        queries = [
            f"SELECT {sql.entry_keys} FROM {sql.ledger} _entry WHERE {condition} "
            f"ORDER BY {', '.join(sql.entry_columns)} LIMIT 2"
            for condition in (blocks(sql, self._pin.condition), running)
        ]
        if sql.in_line != sql.where:  # as for a task that this worker doesn't know
            for condition, more in self._before():
                left_out = f"{keeps_its_place(sql)} AND NOT {sql.where} AND {condition}"
                query = f"SELECT {sql.ops.select_keys} FROM {sql.table} WHERE {sql.pending}"
                queries.append(f"{query} AND {left_out} LIMIT 1")
                params |= more
        found = (key for query in queries for key in sql.keys.read(self._tx.rows(query, params)))
        return next((key for key in found if key != self._row.key), None)

    def ahead(self) -> int:
        """How many rows, of its group if it has one, are due before it. At most `MOST_ROWS`."""
        ledger, sql, tx, count = self._ledger, self._sql, self._tx, 0
        over = f"_entry.token IS NULL AND ({sql.afresh} OR _entry.held_until <= :since)"
        free = f"coalesce({sql.of_entry(over)}, 1 = 1)" if ledger.exists else "1 = 1"
        for condition, params in self._before():
            rows = f"FROM {sql.table} WHERE {sql.pending} AND {sql.where} AND {condition}"
            params |= ledger.window(tx) | {"since": self._since()}
            count += count_up_to(tx, f"{rows} AND {free}", params, MOST_ROWS - count)
        return count

    def _since(self) -> float:
        """When it became due, or due again."""
        row, schedule = self._row, self._ledger.target.schedule
        if row.has_entry and row.until is not None:
            return row.until
        if schedule and row.position is not None:
            return schedule.instant(row.position)
        return self._ledger.clock.now(self._tx)

    def _before(self) -> Iterator[tuple[str, Params]]:
        """Conditions for the due rows that come first, each of which an index can serve."""
        sql = self._sql
        same, params = [self._pin.condition, f"coalesce({sql.due}, 1 = 1)"], dict(self._pin.params)
        for n, (rank, level) in enumerate(zip(sql.target.table.ranks, self._levels, strict=True)):
            params[f"level_{n}"] = level
            earlier, equal = (rank.compared(sign, f":level_{n}") for sign in "<=")
            if level is None:
                earlier, equal = f"{rank.sql} IS NOT NULL", f"{rank.sql} IS NULL"
            yield " AND ".join([*same, earlier]), dict(params)
            same.append(equal)
        for condition, more in self._earlier_in_time():
            yield " AND ".join([*same, condition]), params | more

    def _earlier_in_time(self) -> Iterator[tuple[str, Params]]:
        sql, row, schedule = self._sql, self._row, self._ledger.target.schedule
        parts: tuple[Value, ...] = row.key if sql.keys.composite else (row.key,)
        params = {f"part_{n}": part for n, part in enumerate(parts)}
        lower_key = f"({', '.join(sql.key_columns)}) < ({', '.join(f':{n}' for n in params)})"
        if schedule is None:
            yield lower_key, params
            return
        if self._ledger.spec.null_is_due:
            untimed = row.position is None and not row.has_entry
            yield f"{schedule.sql} IS NULL AND {lower_key if untimed else '1 = 1'}", params
        window = schedule.window(self._since() + 1, row.position)
        seconds = (
            schedule.window(self._since(), None)["reading"] if row.has_entry else self._seconds
        )
        if seconds is not None:
            bound = f"{schedule.sql} <= {schedule.stored(':until')}"
            by_index = bound if self._goes_by_index() else "1 = 1"
            tie = f"{schedule.seconds} = :seconds AND {lower_key}"
            yield (
                f"{by_index} AND ({schedule.seconds} < :seconds OR ({tie}))",
                params | {"seconds": seconds, "until": window["high"]},
            )

    def _goes_by_index(self) -> bool:
        """It has only one spelling of times in order, but a large table can't be read whole."""
        schedule, rows = self._ledger.target.schedule, f"FROM {pending_rows(self._ledger)}"
        if schedule is None or schedule.spelling is None:
            return True
        is_large = count_up_to(self._tx, rows, {}, _READ_WHOLE) == _READ_WHOLE
        return is_large and self._row.position is not None
