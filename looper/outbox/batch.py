"""The rows that one claim won."""

import secrets
from dataclasses import dataclass, field
from typing import Any

from looper.outbox.dialects.base import Key
from looper.outbox.rows import Rows


@dataclass
class Batch:
    source: Rows  # what reads them, which the ledger replaces if the table changes
    limit: int
    bytes: float
    token: int = field(default_factory=lambda: secrets.randbits(63))
    keys: list[Key] = field(default_factory=list)
    rows: list[Any] = field(default_factory=list)  # as `source` loads them
    carry: bool = True  # whether its scans may read the rows that they find
    loaded: bool = False  # only the commit is left
    horizon: Any = None  # from before any of the rows was claimed
    attempts: dict[Key, int] = field(default_factory=dict)  # where not the first
    doomed: dict[Key, Exception] = field(default_factory=dict)
    alone: bool = False  # a suspect's last attempt

    @property
    def room(self) -> int:
        return self.limit - len(self.keys) if self.bytes > 0 else 0
