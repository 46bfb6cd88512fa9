"""Sentry's SDK makes events of log records only if it is told to, or is older than version 3."""

import contextlib
import sys
from collections.abc import Iterator

from looper.log.stand_in import exc_info


@contextlib.contextmanager
def reported(error: object) -> Iterator[None]:
    """Where Sentry is set up, give it an event for the error, unless the block has done so."""
    sdk = sys.modules.get("sentry_sdk")
    # An SDK that lacks `get_isolation_scope` is old enough to go by the log.
    if not (isinstance(error, BaseException) and sdk and hasattr(sdk, "get_isolation_scope")):
        yield
        return
    with sdk.isolation_scope():  # so that another thread's event can't pass for this one
        before = sdk.last_event_id()
        yield
        if sdk.is_initialized() and sdk.last_event_id() == before:
            sdk.capture_exception(exc_info(error))
