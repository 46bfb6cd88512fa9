"""A page for each outbox, as a WSGI application. It needs the `web` extra."""

from looper.errors import ConfigError

try:
    from looper.web.application import app
except ModuleNotFoundError as error:
    raise ConfigError(
        f"the page needs {error.name}; run: pip install 'looper-worker[web]'"
    ) from None

__all__ = ["app"]
