"""Notice a coroutine that was created during a delivery and never awaited.

Its work was not done, so the row must not be marked. Python's only sign of it is a warning, which
filters may swallow and which by default shows once per line. This hook comes before the filters.
"""

import warnings
from collections.abc import Callable
from typing import Any


def watch(noticed: Callable[[str], None]) -> None:
    """Call `noticed` with the coroutine's name, in the context that dropped it, then warn."""
    warn = vars(warnings)["_warn_unawaited_coroutine"]

    def hook(coroutine: Any) -> None:
        noticed(coroutine.__qualname__)
        warn(coroutine)

    vars(warnings)["_warn_unawaited_coroutine"] = hook
