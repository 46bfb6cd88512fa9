"""The steps for groups and limits that differ between the databases."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from looper.db.dialects.base.ops import LedgerOps
from looper.db.transaction import Transaction
from looper.db.types import DriverRow, Key, Params, UserColumn, Value

FLOW_ROW = "(name, kind, item, ends_at, note) VALUES (:name, :kind, :item, :ends_at, :note)"
GATE_IDLE_SECONDS = 2


@dataclass(frozen=True)
class GroupScan:
    """A search for the first `:limit` rows of each of some groups.

    Attributes:
        values: What to select.
        names: The group's columns in SQL, and `columns` as they are reflected.
        group: A row's group, as its id.
    """

    values: str
    condition: str
    order: str
    names: Sequence[str]
    columns: Sequence[UserColumn]
    group: str


class GroupPage(NamedTuple):
    """Rows that were claimed in one statement, in the order of each group's.

    Attributes:
        won: How many got a new entry.
        rows: Their `value_columns`, if there are any.
    """

    keys: list[Key]
    groups: list[str]
    size: int
    won: int
    rows: Sequence[DriverRow] | None


class FlowOps:
    """The portable way to do each, on one table."""

    groups_at_once = 32  # the most that `scan_groups` takes
    branch = "({})"  # a query with a limit of its own, in a UNION

    def __init__(self, ops: LedgerOps) -> None:
        self.ops = ops
        self.terms, self.keys, self.pending_ranges = ops.terms, ops.keys, ops.pending_ranges

    def scan_groups(self, scan: GroupScan, groups: Sequence[Sequence[Value]]) -> tuple[str, Params]:
        """A query for groups that have NULL in the same columns. It may give some rows too many."""
        # Padded with groups that match nothing, so that there are few statements to prepare.
        padding = [[None] * len(scan.names)] * ((1 << (len(groups) - 1).bit_length()) - len(groups))
        branches: list[str] = []
        params: Params = {}
        for g, values in enumerate([*groups, *padding]):
            params |= {f"group_{g}_{n}": value for n, value in enumerate(values)}
            tests = [
                f"{name} IS NULL" if groups[0][n] is None else f"{name} = :group_{g}_{n}"
                for n, name in enumerate(scan.names)
            ]
            branches += [
                f"SELECT {scan.values} FROM {self.terms.table} {self.terms.index_hint} "
                f"WHERE {' AND '.join([pending, *tests, scan.condition])} "
                f"ORDER BY {scan.order} LIMIT :limit"
                for pending in self.pending_ranges()
            ]
        return " UNION ALL ".join(map(self.branch.format, branches)), params

    def claim_groups(
        self, tx: Transaction, scan: GroupScan, groups: Sequence[Sequence[Value]], params: Params
    ) -> GroupPage | None:
        """Find and claim rows at once, past locked ones. None if it can't, as over `:bytes`."""
        return None

    def claim_runs(
        self, tx: Transaction, scan: GroupScan, groups: Sequence[Sequence[Value]], params: Params
    ) -> GroupPage | None:
        """The same, with no gaps: None too if a row is locked, or has a `looper_standing`."""
        return None

    def lock_gates(self, tx: Transaction, query: str, params: Params) -> int:
        """Wait to lock the rows of a query, and count them. If this process freezes, they go."""
        tx.write()
        return len(tx.rows(f"{query} FOR UPDATE", params))

    def locks_are_local(self, tx: Transaction) -> bool:
        """Whether other servers take writes too, and know nothing of this one's locks."""
        return False

    def extend_query(self, flow: str) -> str:
        """Inserts a row of `looper_flow` or, if that would end later, updates it."""
        return (
            f"INSERT INTO {flow} AS _flow {FLOW_ROW} ON CONFLICT (name, kind, item) DO UPDATE "
            "SET ends_at = excluded.ends_at, note = excluded.note "
            "WHERE excluded.ends_at >= _flow.ends_at"
        )
