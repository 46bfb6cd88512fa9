"""Each row's delivery state in Django's admin, with actions to retry and discard."""

from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from django.contrib import admin, messages
from django.db.models import Model, QuerySet
from django.http import HttpRequest
from sqlalchemy.exc import DBAPIError

from looper import log
from looper.db.dialects import dialect_for
from looper.db.transaction import Transaction
from looper.django.databases import database
from looper.django.outboxes import ModelOutbox
from looper.errors import ConfigError, LooperError
from looper.ledger.ledger import Ledger
from looper.outbox import Outbox
from looper.reports.inspector import Inspector
from looper.reports.keys import in_sets
from looper.reports.repairs import Choice
from looper.reports.rows import standings
from looper.reports.why import explain

if TYPE_CHECKING:
    _Base = admin.ModelAdmin[Any]
else:
    _Base = object


class DeliveryAdmin(_Base):
    """A mixin, to put before `ModelAdmin`.

    It adds a `looper_state` column, a read-only `looper_delivery` field that says why, and the
    actions `retry_delivery` and `discard_delivery`, which need the model's change permission.

    Attributes:
        outbox: The same `outbox(...)` that the worker has as its table.
    """

    outbox: Outbox[Any] | None = None

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if not isinstance(self.outbox, ModelOutbox):
            raise ConfigError(f"{type(self).__name__} needs `outbox = looper.django.outbox(...)`")
        self._outbox = self.outbox
        if self.actions is not None:
            self.actions = (*self.actions, "retry_delivery", "discard_delivery")

    def get_list_display(self, request: HttpRequest) -> Any:
        return _with(super().get_list_display(request), "looper_state")

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        own = super().get_readonly_fields(request, obj)
        return own if obj is None else _with(own, "looper_delivery")

    def save_form(self, request: HttpRequest, form: Any, change: bool) -> Any:
        # The form drops fractions of a second. As a new time, that would send a parked row.
        row = super().save_form(request, form, change)
        for name, before in form.initial.items() if change else ():
            after = getattr(row, name, None) if isinstance(before, datetime) else None
            if after is not None and after == before.replace(microsecond=0):
                setattr(row, name, before)
        return row

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        changelist = super().get_changelist_instance(request)
        rows = list(changelist.result_list)  # which the QuerySet keeps, for the template

        def note_states(ledger: Ledger, tx: Transaction) -> None:
            now = ledger.clock.now(tx, within=0)
            for some in in_sets(rows):
                keys = [ledger.target.rows.stored_key(row.pk) for row in some]
                found = standings(ledger, tx, keys).items()
                states = {str(ledger.public_key(key)): each.state(now) for key, each in found}
                for row, key in zip(some, keys, strict=True):
                    row._looper_state = states.get(str(ledger.public_key(key)))

        try:
            with self._inspector() as inspector:
                inspector.look(note_states)
        except (DBAPIError, LooperError) as error:  # no reason to keep people from their rows
            self.message_user(request, _trouble(error), messages.WARNING)
        return changelist

    @admin.display(description="delivery")
    def looper_state(self, row: Model) -> str | None:
        return getattr(row, "_looper_state", None)

    @admin.display(description="delivery")
    def looper_delivery(self, row: Model) -> str:
        try:
            with self._inspector() as inspector:
                return str(inspector.look(lambda ledger, tx: explain(ledger, tx, row.pk)))
        except (DBAPIError, LooperError) as error:
            return _trouble(error)

    @admin.action(permissions=["change"], description="Retry the delivery of the selected rows")
    def retry_delivery(self, request: HttpRequest, rows: "QuerySet[Any]") -> None:
        self._repair(request, rows, "retry", "will be retried")

    @admin.action(permissions=["change"], description="Discard the delivery of the selected rows")
    def discard_delivery(self, request: HttpRequest, rows: "QuerySet[Any]") -> None:
        self._repair(request, rows, "discard", "discarded")

    def _repair(self, request: HttpRequest, rows: "QuerySet[Any]", verb: str, done: str) -> None:
        keys = list(rows.values_list("pk", flat=True))
        try:
            with self._inspector() as inspector:
                count = getattr(inspector, verb)(Choice(keys))
        except (DBAPIError, LooperError) as error:
            return self.message_user(request, _trouble(error), messages.ERROR)
        table, user = self.opts.db_table, str(request.user)
        log.warning(f"admin.{verb}", outbox=table, by=user, chosen=len(keys), changed=count)
        level = messages.SUCCESS if count else messages.WARNING
        return self.message_user(request, f"{count} of {len(keys)} row(s) {done}.", level)

    def _inspector(self) -> Inspector:
        db = database(self._outbox.alias)
        lent = db.in_open_transaction()
        # With no server, the request's transaction may have the only write lock.
        return Inspector.here(self._outbox, lent if lent and dialect_for(lent).in_process else db)


def _with(names: Sequence[Any], name: str) -> list[Any]:
    return [*names] if name in names else [*names, name]


def _trouble(error: Exception) -> str:
    return f"Looper can't read the delivery state: {log.summary(error)}"
