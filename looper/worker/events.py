"""What a worker does about the outcomes of its rows."""

from looper.control import Control
from looper.db.types import UserRow
from looper.threads import ThreadPool
from looper.worker.handler import Handler


class WorkerEvents:
    def __init__(self, handler: Handler, control: Control) -> None:
        self._handler, self._control = handler, control
        self._hooks = ThreadPool("looper-hooks", 1)

    def recorded(self) -> None:
        self._control.wake()

    def failed(self, row: UserRow, error: BaseException, parked: bool) -> None:
        self._handler.on_failure(row, error, parked)

    def failed_later(self, error: BaseException, parked: bool) -> None:
        self._hooks.submit(self._handler.on_failure, None, error, parked)

    def close(self) -> None:
        self._hooks.close()
