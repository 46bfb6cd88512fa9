"""`Delete()` is one SQL statement, where Django's own `delete()` may be many."""

from django.db.migrations.state import StateApps
from django.db.models import DO_NOTHING, ManyToOneRel, Model, deletion

from looper.errors import ConfigError

_KEEP = "keep the rows, with delivered_at or delivered=Flag(...), and delete them through Django"


def refuse_partial_delete(model: type[Model]) -> None:
    """Refuse a model whose delete would fail after the row was sent, or leave orphans."""
    meta = (model._meta.concrete_model or model)._meta
    if isinstance(meta.apps, StateApps):
        return  # a migration's model, which delivers nothing
    start = f"Delete() removes only the row in {model.__name__}'s own table, by SQL"
    if meta.parents:
        parents = ", ".join(parent.__name__ for parent in meta.parents)
        raise ConfigError(f"{start}, and would leave its part in {parents}; {_KEEP}")
    for field in model._meta.private_fields:
        if field.one_to_many:  # a GenericRelation
            raise ConfigError(f"{start}, and would leave its {field.name!r} behind; {_KEEP}")
    # The hidden ones include those from the tables of many-to-many fields.
    for relation in meta.get_fields(include_hidden=True):
        if isinstance(relation, ManyToOneRel) and _needs_django(relation):
            raise ConfigError(
                f"{start}, so the on_delete of {relation.field} would not run; "
                f"{_KEEP}{_other_remedy(relation)}"
            )


def _needs_django(relation: ManyToOneRel) -> bool:
    # From Django 6.1, DB_CASCADE and its like are the database's work.
    in_database = getattr(deletion, "DatabaseOnDelete", ())
    return not (relation.on_delete is DO_NOTHING or isinstance(relation.on_delete, in_database))


def _other_remedy(relation: ManyToOneRel) -> str:
    if relation.parent_link or relation.field.model._meta.auto_created:
        return ""
    return ", or give that field on_delete=DO_NOTHING and do its work in the handler"
