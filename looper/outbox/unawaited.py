"""Notice a coroutine that was created during a delivery and never awaited.

Its work was not done, so the row must not be marked. Python's only sign of it is a warning, which
filters may swallow and which by default shows once per line. This hook comes before the filters.
"""

import gc
import warnings
from collections.abc import Callable
from typing import Any

from looper.errors import GiveUp


class Unawaited(GiveUp):
    """Parks the row: each retry would repeat whatever else the handler did."""


def watch(noticed: Callable[[Unawaited], None]) -> None:
    """Call `noticed` in the context that dropped such a coroutine, then warn as usual."""
    warn = vars(warnings)["_warn_unawaited_coroutine"]
    collecting = False

    def on_collection(phase: str, _details: object) -> None:
        nonlocal collecting
        collecting = phase == "start"

    def hook(coroutine: Any) -> None:
        if not collecting:  # what the garbage collector finds may be anyone's
            name = coroutine.__qualname__
            noticed(Unawaited(f"coroutine {name}() was never awaited; add the missing await"))
        warn(coroutine)

    gc.callbacks.append(on_collection)
    vars(warnings)["_warn_unawaited_coroutine"] = hook
