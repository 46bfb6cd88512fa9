"""Create the ledger in a migration."""

from django.db import transaction
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.operations.base import Operation
from django.db.migrations.state import ProjectState
from django.db.models import Model

from looper.django.connections import borrow
from looper.django.outboxes import outbox
from looper.outbox import inspect
from looper.table.delivered import Flag


class CreateLedger(Operation):
    """A migration operation that creates a model's ledger, for workers that may not create tables.

    Args:
        model_name: A model of the migration's own app.
        scheduled_at: As passed to `outbox`, like the next two.
        delivered_at: The field for the time of delivery.
        delivered: A `Flag`, in place of `delivered_at`.
    """

    reduces_to_sql = False  # the ledger's key takes its type from the table as it then stands

    def __init__(
        self,
        model_name: str,
        *,
        scheduled_at: str | None = "scheduled_at",
        delivered_at: str | None = None,
        delivered: Flag | None = None,
    ) -> None:
        self.model_name = model_name
        self.scheduled_at = scheduled_at
        self.delivered_at = delivered_at
        self.delivered = delivered

    def describe(self) -> str:
        return f"Create Looper's ledger for {self.model_name}"

    def state_forwards(self, app_label: str, state: ProjectState) -> None:
        """The ledger is no model, so `makemigrations` never sees it."""

    def database_forwards(
        self,
        app_label: str,
        editor: BaseDatabaseSchemaEditor,
        before: ProjectState,
        after: ProjectState,
    ) -> None:
        self._apply(after.apps.get_model(app_label, self.model_name), editor, create=True)

    def database_backwards(
        self,
        app_label: str,
        editor: BaseDatabaseSchemaEditor,
        before: ProjectState,
        after: ProjectState,
    ) -> None:
        self._apply(before.apps.get_model(app_label, self.model_name), editor, create=False)

    def _apply(self, model: type[Model], editor: BaseDatabaseSchemaEditor, *, create: bool) -> None:
        alias = editor.connection.alias
        if not self.allow_migrate_model(alias, model):
            return
        box = outbox(
            model,
            using=alias,
            scheduled_at=self.scheduled_at,
            delivered_at=self.delivered_at,
            delivered=self.delivered,
        )
        with (
            transaction.atomic(alias),  # on MySQL a migration has none, and savepoints need one
            borrow(editor.connection).connect() as connection,
        ):
            target = inspect(box, connection, lambda ledger, tx: ledger.target)
        name = target.table.dialect.catalog.name_of(target.ledger)
        statement = target.ledger_ddl() if create else f"DROP TABLE IF EXISTS {name}"
        editor.execute(statement, None)
