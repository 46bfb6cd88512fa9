"""PostgreSQL's date and timestamp types."""

from datetime import UTC, tzinfo

from looper.db.text_times import TextTimes
from looper.db.times import TypedTimes
from looper.db.types import UserColumn


class PostgreSQLTimes(TypedTimes):
    always_readable = True

    def __init__(self, sql: str, column: UserColumn, zone: tzinfo | None) -> None:
        self.naive = not getattr(column.type, "timezone", False)
        super().__init__(sql, column, zone if self.naive else UTC)
        self.position = self.seconds = f"date_part('epoch', {sql})"

    def stored(self, position: str) -> str:
        moment = f"to_timestamp(CAST({position} AS float8))"
        # As a subquery it is worked out once. In a prepared plan it would be for each row.
        return f"(SELECT {moment} AT TIME ZONE 'UTC')" if self.naive else f"(SELECT {moment})"

    @property
    def digits(self) -> int:
        precision = getattr(self.column.type, "precision", None)
        return 6 if precision is None else int(precision)


class PostgreSQLTextTimes(TextTimes):
    def matches(self, text: str, pattern: str) -> str:
        # A regular expression takes longer under a language's collation, or is refused.
        return f"CAST({text} AS text) COLLATE \"C\" ~ '{pattern}'"

    def wall_seconds(self, text: str) -> str:
        return f"date_part('epoch', CAST({text} AS timestamp))"

    def instant_seconds(self, text: str) -> str:
        return f"date_part('epoch', CAST({text} AS timestamptz))"

    def checksum(self, text: str) -> str:
        return f'abs(CAST(hashtext(CAST({text} AS text) COLLATE "C") AS float8))'
