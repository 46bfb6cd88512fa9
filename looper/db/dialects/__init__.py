"""What differs between the databases. Nothing outside this package knows one's name."""

from sqlalchemy import URL, Engine

from looper.db.dialects.base.dialect import Dialect
from looper.db.dialects.mysql.dialect import MariaDB, MySQL
from looper.db.dialects.postgresql.dialect import PostgreSQL
from looper.db.dialects.sqlite.dialect import SQLite
from looper.errors import ConfigError

__all__ = ["Dialect", "dialect_class", "dialect_for", "usual_driver"]

_DIALECTS: dict[str, type[Dialect]] = {
    "sqlite": SQLite,
    "postgresql": PostgreSQL,
    "mysql": MySQL,
    "mariadb": MariaDB,
}
_ALIASES = {"postgres": "postgresql", "mariadb": "mysql"}


def dialect_for(engine: Engine) -> Dialect:
    """The engine's dialect. Until the engine has connected, that is the one its URL names."""
    name = "mariadb" if getattr(engine.dialect, "is_mariadb", False) else engine.dialect.name
    return (_DIALECTS.get(name) or dialect_class(engine.url))(engine)


def dialect_class(url: URL) -> type[Dialect]:
    """The URL's dialect. A database or driver that isn't supported is refused by name."""
    backend = url.get_backend_name()
    if backend not in _DIALECTS:
        raise ConfigError(f"Looper works on SQLite, PostgreSQL, MariaDB and MySQL, not {backend!r}")
    dialect = _DIALECTS[backend]
    if url.get_driver_name() not in dialect.drivers:
        choices = " or ".join(f"{backend}+{driver}://" for driver in dialect.drivers)
        raise ConfigError(f"Looper can't use the driver {url.get_driver_name()!r}; use {choices}")
    return dialect


def usual_driver(backend: str) -> str:
    """The start of a URL for this database, with the driver that Looper's extras install."""
    dialect = _DIALECTS.get(_ALIASES.get(backend, backend))
    return dialect.usual_driver if dialect else backend
