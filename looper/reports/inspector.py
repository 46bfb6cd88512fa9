"""One outbox in one database, opened for reports and repairs."""

import functools
from collections.abc import Callable
from typing import Self, TypeVar

from sqlalchemy import Connection, Engine

from looper.db.borrowed import BorrowedConnection
from looper.db.connect import transactor_for
from looper.db.resolve import resolve, unwrap
from looper.db.scope import Scope
from looper.db.transaction import ORDINARY, Deadline, Transaction
from looper.db.types import UserRow
from looper.errors import ConfigError
from looper.ledger import names
from looper.ledger.ledger import Ledger
from looper.reports import pauses, repairs
from looper.reports.repairs import Choice
from looper.table import columns
from looper.table.spec import Spec

T = TypeVar("T")


class Inspector:
    """Owns its connections. A look creates nothing. A Connection is used as it is.

    Attributes:
        is_the_workers: The outbox is one that workers use, and not one described from memory.
    """

    is_the_workers = True

    def __init__(
        self,
        spec: Spec[UserRow],
        bind: Engine | Connection,
        scope: Scope,
        deadline: Deadline = ORDINARY,
    ) -> None:
        self.spec, self._scope, self._deadline = spec, scope, deadline
        self._transactor = (
            BorrowedConnection(bind)
            if isinstance(bind, Connection)
            else transactor_for(bind, spec.lease)
        )
        self._ledger: Ledger | None = None

    @classmethod
    def here(cls, spec: Spec[UserRow], db: object) -> Self:
        """In the caller's scope."""
        found = unwrap(db)
        return cls(spec, resolve(found, spec), Scope.here(found, orm=spec.mapper is not None))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._transactor.close()

    def look(self, report: Callable[[Ledger, Transaction], T]) -> T:
        """Run a report in one transaction."""
        return self._use(lambda ledger: ledger.run(lambda tx: report(ledger, tx), self._deadline))

    def retry(self, choice: Choice) -> int:
        return self._use(lambda ledger: repairs.retry(ledger, choice))

    def discard(self, choice: Choice) -> int:
        # A row that has never been claimed needs an entry, and so a ledger.
        return self._use(lambda ledger: repairs.discard(ledger, choice), create=bool(choice.keys))

    def set_paused(self, paused: bool) -> bool:
        """Returns whether that changed anything."""
        # With the ledger, since the pause is kept under its name, which opening may settle.
        return self._use(lambda ledger: pauses.set_paused(ledger, paused), create=paused)

    def provide_flow_table(self) -> None:
        self._use(pauses.provide_flow_table)

    def _use(self, work: Callable[[Ledger], T], *, create: bool = False) -> T:
        return self._scope.run(lambda: work(self._open(create=create)))

    def _open(self, *, create: bool) -> Ledger:
        ledger = self._ledger
        if ledger is not None and ledger.exists:
            ledger.notice_changes(self._deadline)
            return ledger
        ledger = Ledger(self._transactor, self.spec, read_only=True, deadline=self._deadline)
        if create and not ledger.exists:
            if not self.is_the_workers:
                ledger.run(functools.partial(_refuse_other_ledger, ledger), self._deadline)
            ledger = Ledger(self._transactor, self.spec, deadline=self._deadline)
        self._ledger = ledger
        return ledger


def _refuse_other_ledger(ledger: Ledger, tx: Transaction) -> None:
    """The workers would never look at a pause or a discard in a ledger of its own."""
    table, schema = ledger.target.table, ledger.target.ledger.schema
    for mark in [*table.real.c.keys(), columns.mark_name(None)]:
        name = names.usual_name(table.label, mark)
        if table.dialect.catalog.has_table(tx.connection, schema, name):
            raise ConfigError(
                f"the workers on {table.label} use the ledger {name}, and these options mean "
                "another; name the worker's TARGET, or give the options that its Outbox has"
            )
