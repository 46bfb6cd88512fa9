"""The calls that wait on the database, for code that runs on an event loop."""

from looper.asyncio.claims import Claim, Claims, current_claim, next_for_delivery
from looper.asyncio.tasks import cancel, offload, offload_many, task_status
from looper.asyncio.testing import drain

__all__ = [
    "Claim",
    "Claims",
    "cancel",
    "current_claim",
    "drain",
    "next_for_delivery",
    "offload",
    "offload_many",
    "task_status",
]
