"""The promise tests again, with each of Looper's own statements on an async driver.

Those that write through a plain `claim.session` have their async forms in `test_claims.py`.
"""

import functools
import inspect

import pytest
from sqlalchemy.ext.asyncio import create_async_engine

from looper.db.resolve import resolve
from looper.delivery import helper
from looper.reports import inspector
from looper.worker import settings
from tests.asyncio.conftest import async_url
from tests.ledger import test_promises
from tests.ledger.test_promises import rival  # noqa: F401

for _name, _test in vars(test_promises).items():
    if _name.startswith("test_") and ".session" not in inspect.getsource(_test):
        globals()[_name] = _test


@pytest.fixture(autouse=True)
def on_an_async_driver(kind, driver, monkeypatch):
    @functools.cache
    def twin(engine):
        return create_async_engine(async_url(engine.url, driver)).sync_engine

    for module in (helper, inspector, settings):
        monkeypatch.setattr(module, "resolve", lambda *given: twin(resolve(*given)))
    yield
    assert twin.cache_info().misses
