"""Create the ledger in a migration."""

import sqlalchemy
from django.db import router, transaction
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.backends.utils import split_identifier
from django.db.migrations.operations.base import Operation
from django.db.migrations.serializer import BaseSerializer, Serializer, serializer_factory
from django.db.migrations.state import ProjectState
from django.db.models import Model

from looper.db import tables
from looper.db.transaction import Transaction
from looper.django.connections import borrow
from looper.django.fields import FieldNames
from looper.django.outboxes import outbox
from looper.ledger.ledger import Ledger
from looper.outbox import inspect
from looper.table.delivered import Clear, Delete, Delivered, Flag


class CreateLedger(Operation):
    """A migration operation that creates a model's ledger, for workers that may not create tables.

    Args:
        model_name: A model of the migration's own app, or another's as `"app.Model"`.
        scheduled_at: As passed to `outbox`, like the rest.
        delivered_at: The field for the time of delivery.
        delivered: A `Flag`, `Delete()` or `Clear()`.
        key: Never needed, as it is the model's primary key.
        flow: Add what `group_by`, `in_order` and the limits need. The ledger may exist already.
    """

    reduces_to_sql = False  # the ledger's key takes its type from the table as it then stands

    def __init__(
        self,
        model_name: str,
        *,
        scheduled_at: str | None = "scheduled_at",
        delivered_at: str | None = None,
        delivered: Delivered | None = None,
        key: FieldNames | None = None,
        flow: bool = False,
    ) -> None:
        self.model_name = model_name
        self.scheduled_at = scheduled_at
        self.delivered_at = delivered_at
        self.delivered = delivered
        self.key = key
        self.flow = flow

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
        self._apply(self._model(app_label, after), editor, create=True)

    def database_backwards(
        self,
        app_label: str,
        editor: BaseDatabaseSchemaEditor,
        before: ProjectState,
        after: ProjectState,
    ) -> None:
        self._apply(self._model(app_label, before), editor, create=False)

    def _model(self, app_label: str, state: ProjectState) -> type[Model]:
        other_app, _, name = self.model_name.rpartition(".")
        model: type[Model] = state.apps.get_model(other_app or app_label, name)
        return model

    def _apply(self, model: type[Model], editor: BaseDatabaseSchemaEditor, *, create: bool) -> None:
        alias = editor.connection.alias
        # Not `self.allow_migrate_model`, which turns down every unmanaged model and every proxy.
        if not router.allow_migrate_model(alias, model) or _has_no_table(model, editor):
            return
        box = outbox(
            model,
            using=alias,
            scheduled_at=self.scheduled_at,
            delivered_at=self.delivered_at,
            delivered=self.delivered,
            key=self.key,
            in_order=self.flow,
        )
        with (
            transaction.atomic(alias),  # on MySQL a migration has none, and savepoints need one
            borrow(editor.connection).connect() as connection,
        ):
            statements = inspect(box, connection, self._creation if create else self._removal)
        for statement in statements:
            editor.execute(statement, None)

    def _creation(self, ledger: Ledger, tx: Transaction) -> list[str]:
        return [
            ddl for table in ledger.intended(tx).own_tables for ddl in tables.changes(tx, table)
        ]

    def _removal(self, ledger: Ledger, tx: Transaction) -> list[str]:
        if self.flow:  # an earlier migration may have made the ledger, and more columns do no harm
            return []
        target = ledger.intended(tx)
        return [f"DROP TABLE IF EXISTS {target.table.dialect.catalog.name_of(target.ledger)}"]


def _has_no_table(model: type[Model], editor: BaseDatabaseSchemaEditor) -> bool:
    """Whether a model's table is not for migrations to make, and is missing, as in a test."""
    meta = (model._meta.concrete_model or model)._meta
    if meta.can_migrate(editor.connection):
        return False
    schema, name = split_identifier(meta.db_table)
    return not sqlalchemy.inspect(borrow(editor.connection)).has_table(name, schema or None)


class _DeliveredSerializer(BaseSerializer):
    """Lets `squashmigrations` write a `CreateLedger` out again."""

    def serialize(self) -> tuple[str, set[str]]:
        arguments, imports = [], {"import looper"}
        for name, value in vars(self.value).items():
            code, needed = serializer_factory(value).serialize()
            arguments.append(f"{name}={code}")
            imports |= needed
        return f"looper.{type(self.value).__name__}({', '.join(arguments)})", imports


for _kind in (Flag, Delete, Clear):
    Serializer.register(_kind, _DeliveredSerializer)
