"""What the application's listeners and column types need around Looper's transactions.

They may choose the schema, the tenant or a decryption key from a Session, from context variables,
or inside a worker's `context`. Looper's threads have none of those unless they are carried over.
"""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from sqlalchemy import Connection, Engine, event

from looper.db import internals

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

P = ParamSpec("P")
T = TypeVar("T")
ContextFactory = Callable[[], contextlib.AbstractContextManager[object]]


class Scope:
    """The surroundings of a worker, or of one call to the helper.

    Args:
        session: The application's Session, for its listeners and `info`. It is never used for SQL.
        context: A worker's `context`.
        variables: The context variables to run with. By default, those of whoever calls `run`.
    """

    def __init__(
        self,
        session: "Session | None" = None,
        context: ContextFactory | None = None,
        variables: contextvars.Context | None = None,
    ) -> None:
        self._session = session
        self._context = context
        self.has_context = context is not None
        self._variables = variables
        self._on_begin = internals.listeners_of(session, "after_begin") if session else []
        self._on_query = internals.listeners_of(session, "do_orm_execute") if session else []

    @classmethod
    def here(cls, db: object, *, orm: bool) -> "Scope":
        """The caller's scope."""
        return cls(session_of(db, orm=orm), None, contextvars.copy_context())

    def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `function` with this as the `current` scope."""
        variables = self._variables
        variables = contextvars.copy_context() if variables is None else variables.copy()
        variables.run(_current.set, self)
        return variables.run(function, *args, **kwargs)

    def is_listening(self, engine: Engine) -> bool:
        """Whether the application's code has a say in what a transaction sees."""
        return bool(
            self._on_begin
            or internals.listens_to_begin(engine)
            or internals.listens_to_checkout(engine)
            or internals.listens_to_statements(engine)
        )

    @property
    def filters_queries(self) -> bool:
        """Whether a listener may add criteria to the ORM's queries."""
        return bool(self._on_query)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Be inside the worker's `context`, if there is one. It is never entered twice."""
        if self._context is None or _inside.get():
            yield
            return
        token = _inside.set(True)
        try:
            with self._context():
                yield
        finally:
            _inside.reset(token)

    def announce_begin(self, connection: Connection) -> None:
        """Call the Session's `after_begin` listeners for a transaction of Looper's."""
        if self._on_begin:
            from sqlalchemy.orm import Session

            with Session() as blank:
                transaction = blank.begin()
                for listener in self._on_begin:
                    listener(self._session, transaction, connection)

    def lend_to(self, session: "Session") -> None:
        """Have a Session of Looper's filter its queries as the application's does."""
        if self._session is not None:
            session.info.update(self._session.info)  # listeners on the class hear it too
        if self._on_query:
            known = internals.listeners_of(session, "do_orm_execute")
            for listener in self._on_query:
                if listener not in known:
                    event.listen(session, "do_orm_execute", listener)


PLAIN = Scope()
_current = contextvars.ContextVar("looper_scope", default=PLAIN)
_inside = contextvars.ContextVar("looper_inside_context", default=False)
current = _current.get


def session_of(db: object, *, orm: bool) -> "Session | None":
    """The Session that `db` is. With `orm`, listeners on the class count for any `db`."""
    if "sqlalchemy.orm" not in sys.modules or (isinstance(db, str | Engine) and not orm):
        return None
    from sqlalchemy.orm import Session, scoped_session

    if isinstance(db, scoped_session):
        db = db()
    if isinstance(db, Session):
        return db
    return Session() if orm else None
