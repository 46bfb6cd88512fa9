"""MariaDB's and MySQL's date and time types."""

from datetime import UTC, tzinfo

from looper.db.text_times import TextTimes
from looper.db.times import TypedTimes
from looper.db.types import Params, UserColumn, Value

EPOCH = "TIMESTAMP'1970-01-01 00:00:00'"


class MySQLTimes(TypedTimes):
    naive = True
    zero = "= 0"  # as text, a zero date would be refused by a strict mode

    def __init__(self, sql: str, column: UserColumn, zone: tzinfo | None) -> None:
        super().__init__(sql, column, zone)
        seconds = f"(TIMESTAMPDIFF(MICROSECOND, {EPOCH}, {sql}) / 1e6)"
        # Arithmetic on a zero date is an error inside a write.
        self.position = self.seconds = f"IF(DAY({sql}) * MONTH({sql}) > 0, {seconds}, NULL)"

    def stored(self, position: str) -> str:
        return f"({EPOCH} + INTERVAL ROUND({position} * 1e6) MICROSECOND)"

    @property
    def digits(self) -> int:
        return getattr(self.column.type, "fsp", None) or 0


class MySQLTimestamps(MySQLTimes):
    """TIMESTAMP holds an instant, but is compared and written in the connection's zone."""

    naive = False

    def __init__(self, sql: str, column: UserColumn, zone: tzinfo | None) -> None:
        super().__init__(sql, column, UTC)
        self.position = self.seconds = f"(NULLIF(UNIX_TIMESTAMP({sql}), 0) * 1e0)"

    def stored(self, position: str) -> str:
        return f"FROM_UNIXTIME(CAST({position} AS DECIMAL(20, 6)))"

    @property
    def mark_sql(self) -> str:
        return f"NOW({self.digits})"

    def window(self, now: float, example: Value) -> Params:
        # Wide enough for the hour that the connection's zone may be repeating.
        return super().window(now, example) | {"low": now - 3600, "high": now + 3600}


class MySQLTextTimes(TextTimes):
    def matches(self, text: str, pattern: str) -> str:
        return f"{text} REGEXP '{pattern}'"

    def wall_seconds(self, text: str) -> str:
        # Whatever a cast leaves over is an error inside a write.
        clock = f"regexp_substr(substr({text}, 12, 15), '^[0-9.\\:]*')"
        moment = f"CAST(rtrim(concat(left({text}, 10), ' ', {clock})) AS DATETIME(6))"
        return f"(TIMESTAMPDIFF(MICROSECOND, {EPOCH}, {moment}) / 1e6)"

    def instant_seconds(self, text: str) -> str:
        digits = f"replace(regexp_substr(substr({text}, 17), '[+-][0-9\\:]+'), '\\:', '')"
        offset = f"CAST(rpad(coalesce({digits}, ''), 5, '0') AS SIGNED)"  # as in -530
        return f"({self.wall_seconds(text)} - {offset} DIV 100 * 3600 - {offset} MOD 100 * 60)"

    def checksum(self, text: str) -> str:
        return f"crc32({text})"
