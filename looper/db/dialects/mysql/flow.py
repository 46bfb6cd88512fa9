"""Groups and limits on MariaDB and MySQL."""

from looper.db.dialects.base.flow import FLOW_ROW, GATE_IDLE_SECONDS, FlowOps
from looper.db.dialects.mysql import galera
from looper.db.transaction import Transaction
from looper.db.types import Params


class MySQLFlowOps(FlowOps):
    def extend_query(self, flow: str) -> str:
        return (
            f"INSERT INTO {flow} {FLOW_ROW} ON DUPLICATE KEY UPDATE "
            "note = IF(VALUES(ends_at) >= ends_at, VALUES(note), note), "
            "ends_at = greatest(ends_at, VALUES(ends_at))"
        )


class MariaDBFlowOps(MySQLFlowOps):
    def lock_gates(self, tx: Transaction, query: str, params: Params) -> int:
        # It can't be set for one transaction, so the connection keeps it.
        if tx.connection.info.pop("looper_patient", False):
            tx.count(f"SET SESSION idle_transaction_timeout = {GATE_IDLE_SECONDS}")
        return super().lock_gates(tx, query, params)

    def locks_are_local(self, tx: Transaction) -> bool:
        return galera.detect(tx.connection)
