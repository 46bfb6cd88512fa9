"""A Session that costs next to nothing until something uses it."""

from collections.abc import Iterable

from sqlalchemy.orm import Session

# Private to SQLAlchemy. `tests/db/test_internals.py` has the canary.
from sqlalchemy.orm.session import _new_sessionid, _sessions

from looper.db.internals import state_of
from looper.db.types import UserRow, Value


class DormantSession(Session):
    """Each row that can lazy-load needs a Session, and most never use it.

    To set one up and attach a row takes longer than the rest of a delivery. So the rows are only
    told which session is theirs, and all else is done when an attribute is first found missing.
    """

    dormant = True

    def __init__(self, rows: Iterable[UserRow]) -> None:
        self._number = number = _new_sessionid()
        _sessions[number] = self
        # A row that the handler has put in a session of its own is that session's to save.
        self._promised = [row for row in rows if row is not None and not state_of(row).session]
        for row in self._promised:
            state_of(row).session_id = number

    def __getattr__(self, name: str) -> Value:
        if self.dormant:
            self._wake()
        return object.__getattribute__(self, name)

    def _wake(self) -> None:
        self.dormant = False
        set_so_far = vars(self).copy()
        super().__init__(expire_on_commit=False, join_transaction_mode="create_savepoint")
        vars(self).update(set_so_far)
        # Whoever woke it may have read a row's number already, and be about to compare the two.
        del _sessions[self.hash_key]
        self.hash_key = self._number
        for row in self._promised:
            state_of(row).session_id = None
        self.add_all(self._promised)
