"""Groups and limits on PostgreSQL."""

from collections.abc import Callable, Sequence
from operator import itemgetter

from looper.db.dialects.base.flow import GATE_IDLE_SECONDS, FlowOps, GroupPage, GroupScan
from looper.db.dialects.postgresql.ops import PostgreSQLKeys, PostgreSQLOps
from looper.db.transaction import Transaction
from looper.db.types import Params, Value


class PostgreSQLFlowOps(FlowOps):
    groups_at_once = 250
    ops: PostgreSQLOps

    def claim_groups(
        self, tx: Transaction, scan: GroupScan, groups: Sequence[Sequence[Value]], params: Params
    ) -> GroupPage | None:
        def search(values: list[str]) -> str:
            return self._lateral(
                scan, groups, ", ".join([scan.values, *values]), self.ops.lock_rows
            )

        return self._claim(tx, search, params | _arrays(groups))

    def claim_runs(
        self, tx: Transaction, scan: GroupScan, groups: Sequence[Sequence[Value]], params: Params
    ) -> GroupPage | None:
        terms, (heads, arrays) = self.terms, self.scan_groups(scan, groups)
        pairs = zip(terms.key_columns, self.keys.names, strict=True)
        # The row may have been edited since the scan's snapshot, so the lock tests it again.
        tests = [f"{column} = _head.{name}" for column, name in pairs]
        tests += [terms.wanted, terms.due, f"{scan.group} = _head.looper_group"]

        def search(values: list[str]) -> str:
            own = [f"{terms.position} AS looper_at", f"{terms.size} AS looper_size", *values]
            return (
                f"SELECT _head.*, locked.* FROM ({heads}) _head "
                f"LEFT JOIN LATERAL (SELECT {', '.join(own)} FROM {terms.table} "
                f"WHERE _head.looper_standing = 0 AND {' AND '.join(tests)} {self.ops.lock_rows}) "
                "locked ON true"
            )

        return self._claim(tx, search, params | arrays)

    def _claim(
        self, tx: Transaction, search: Callable[[list[str]], str], params: Params
    ) -> GroupPage | None:
        query = self.ops.fused_claim(search, grouped=True)
        *found, (_, _, size, won, *_) = self.keys.fold(tx.rows(query, params))
        if won is None and found:
            return None
        keys, ids = list(map(itemgetter(0), found)), list(map(itemgetter(3), found))
        return GroupPage(keys, ids, size or 0, int(won or 0), self.ops.values_in(found))

    def scan_groups(self, scan: GroupScan, groups: Sequence[Sequence[Value]]) -> tuple[str, Params]:
        if not scan.names:
            return super().scan_groups(scan, groups)
        return self._lateral(scan, groups, scan.values, ""), _arrays(groups)

    def _lateral(
        self, scan: GroupScan, groups: Sequence[Sequence[Value]], values: str, lock: str
    ) -> str:
        given = PostgreSQLKeys(scan.columns, self.keys.driver, "groups")
        tests = [
            f"{name} IS NULL" if value is None else f"{name} = _group.{own}"
            for name, own, value in zip(scan.names, given.names, groups[0], strict=True)
        ]
        if groups[0][0] is not None:
            # With `=`, the planner may go by the index of times, past all other groups' rows.
            tests[0] = f"{scan.names[0]} = ANY(ARRAY[_group.key_1])"
        return (
            f"SELECT firsts.* FROM unnest({given.arrays()}) AS _group({', '.join(given.names)}), "
            f"LATERAL (SELECT {values} FROM {self.terms.table} "
            f"WHERE {' AND '.join([*self.pending_ranges(), *tests, scan.condition])} "
            f"ORDER BY {', '.join([*scan.names, scan.order])} LIMIT :limit {lock}) firsts"
        )

    def lock_gates(self, tx: Transaction, query: str, params: Params) -> int:
        idle = f"'idle_in_transaction_session_timeout', '{GATE_IDLE_SECONDS}s'"
        if "looper_mode" not in tx.connection.info:  # the transaction is someone else's
            return super().lock_gates(tx, query, params)
        locking = f"SELECT set_config({idle}, true) FROM ({query} FOR UPDATE) gates"
        return len(tx.rows(locking, params))


def _arrays(groups: Sequence[Sequence[Value]]) -> Params:
    return {f"groups_{n}": list(part) for n, part in enumerate(zip(*groups, strict=True))}
