"""Create the ledger in a migration."""

from typing import Any

from django.db import transaction
from django.db.migrations.operations.base import Operation

from looper.django.connections import borrow
from looper.django.outboxes import outbox
from looper.outbox.outbox import inspecting


class CreateLedger(Operation):
    """A migration operation that creates a model's ledger, for workers that may not create tables.

    Args:
        model_name: A model of the migration's own app.
        **options: `scheduled_at`, `delivered_at` or `delivered`, as passed to `outbox`.
    """

    reduces_to_sql = False  # the ledger's key takes its type from the table as it then stands

    def __init__(self, model_name: str, **options: Any) -> None:
        self.model_name, self.options = model_name, options

    def describe(self) -> str:
        return f"Create Looper's ledger for {self.model_name}"

    def state_forwards(self, app_label: str, state: Any) -> None:
        """The ledger is no model, so `makemigrations` never sees it."""

    def database_forwards(self, app_label: str, editor: Any, before: Any, after: Any) -> None:
        self._apply(after.apps.get_model(app_label, self.model_name), editor, create=True)

    def database_backwards(self, app_label: str, editor: Any, before: Any, after: Any) -> None:
        self._apply(before.apps.get_model(app_label, self.model_name), editor, create=False)

    def _apply(self, model: Any, editor: Any, *, create: bool) -> None:
        alias = editor.connection.alias
        if not self.allow_migrate_model(alias, model):
            return
        box = outbox(model, using=alias, **self.options)
        with (
            transaction.atomic(alias),  # on MySQL a migration has none, and savepoints need one
            borrow(editor.connection).connect() as connection,
            inspecting(box, connection) as ledger,
        ):
            statement = ledger.ddl() if create else f"DROP TABLE IF EXISTS {ledger.sql.ledger}"
        editor.execute(statement, None)
