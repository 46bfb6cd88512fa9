"""What differs between the databases."""

from sqlalchemy import URL

from looper.errors import ConfigError
from looper.outbox.dialects.base import Dialect
from looper.outbox.dialects.mysql import MySQL
from looper.outbox.dialects.postgresql import PostgreSQL
from looper.outbox.dialects.sqlite import SQLite

_DIALECTS: dict[str, type[Dialect]] = {
    "sqlite": SQLite,
    "postgresql": PostgreSQL,
    "mysql": MySQL,
    "mariadb": MySQL,
}


def dialect_for(url: URL) -> type[Dialect]:
    """Return the URL's dialect, refusing by name a database or driver that isn't supported."""
    backend = url.get_backend_name()
    if backend not in _DIALECTS:
        raise ConfigError(f"Looper works on SQLite, PostgreSQL, MariaDB and MySQL, not {backend!r}")
    dialect = _DIALECTS[backend]
    if url.get_driver_name() not in dialect.drivers:
        choices = " or ".join(f"{backend}+{driver}://" for driver in dialect.drivers)
        raise ConfigError(f"Looper can't use the driver {url.get_driver_name()!r}; use {choices}")
    return dialect
