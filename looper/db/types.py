"""Names for the values whose types only the user's table, or the driver, knows."""

from typing import Any, TypeAlias

from sqlalchemy import Column
from sqlalchemy.types import TypeEngine

Key: TypeAlias = Any  # as the driver gives it: one value, or a tuple for a composite key
Value: TypeAlias = Any  # of one of the user's columns
UserRow: TypeAlias = Any  # a Row, an ORM object or a model's instance
DriverRow: TypeAlias = tuple[Value, ...]
DriverObject: TypeAlias = Any  # a DB-API connection or cursor, with its driver's extensions
UserColumn: TypeAlias = Column[Value]
UserType: TypeAlias = TypeEngine[Value]
Params: TypeAlias = dict[str, Value]
