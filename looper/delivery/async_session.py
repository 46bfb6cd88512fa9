"""`claim.session` on an async engine."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

from sqlalchemy import Connection
from sqlalchemy.ext.asyncio import AsyncSession

from looper.db import bridge
from looper.db.types import Key, UserRow
from looper.delivery.holder import Holder
from looper.delivery.leases import Lease
from looper.delivery.session import ClaimSession
from looper.errors import LooperError
from looper.ledger.outcome import Outcomes
from looper.ledger.write import Grant, SettleResult

T = TypeVar("T")

_NO_LOOP = (
    "on an async engine, claim.session is an AsyncSession; use it in an `async def` handler, "
    "or with looper.asyncio.next_for_delivery"
)


class BridgedSession(ClaimSession):
    """Its connection is from the engine's pool, so all its work is done on the handler's loop."""

    def __init__(self, holder: Holder, lease: Lease, rows: Mapping[Key, UserRow]) -> None:
        super().__init__(holder, lease, rows)
        self._loop = bridge.running_loop() or bridge.home.get()
        self._given: AsyncSession | None = None

    def for_handler(self) -> AsyncSession:
        if bridge.running_loop() is None:
            raise LooperError(_NO_LOOP)
        self._given = self._given or _AsyncClaimSession(self)
        return self._given

    def get_bind(self, *_: object, **__: object) -> Connection:
        if self._held is None:
            if bridge.running_loop() is None:
                raise LooperError(_NO_LOOP)
            self._loop = bridge.running_loop()
        return super().get_bind()

    def _is_cut_off(self, error: BaseException) -> bool:
        # A cancellation also closes the connection, and a timeout must cost its attempt.
        driver = self._ledger.transactor.engine.dialect
        return isinstance(error, driver.loaded_dbapi.Error) and driver.is_disconnect(
            error, None, None
        )

    def _works(self) -> bool:
        try:
            return self._at_home(super()._works)
        except LooperError:
            return True

    def _commit_with(self, outcomes: Outcomes, grant: Grant) -> SettleResult:
        return self._at_home(functools.partial(super()._commit_with, outcomes, grant))

    def abandon(self) -> None:
        self._given = None  # it refers back to this one
        if self._held is None:
            return super().abandon()
        with contextlib.suppress(LooperError):
            return self._at_home(super().abandon)

    def _at_home(self, function: Callable[[], T]) -> T:
        if self._loop is None:
            raise LooperError(_NO_LOOP)
        return bridge.on_loop(self._loop, function)


class _AsyncClaimSession(AsyncSession):
    def __init__(self, session: BridgedSession) -> None:
        super().__init__(sync_session_class=lambda **_: session)  # type: ignore[arg-type]

    async def __aexit__(self, type_: object, value: object, traceback: object) -> None:
        if type_ is not None:
            await self.rollback()
