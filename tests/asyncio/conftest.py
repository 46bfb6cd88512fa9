import asyncio
import inspect

import pytest
from sqlalchemy import make_url
from sqlalchemy.ext.asyncio import create_async_engine

DRIVERS = {
    "sqlite": "sqlite+aiosqlite",
    "postgresql": "postgresql+asyncpg",
    "mariadb": "mysql+aiomysql",
    "mysql": "mysql+aiomysql",
}


def async_url(url, driver=None):
    url = make_url(url)
    return url.set(drivername=driver or DRIVERS[url.get_backend_name()])


def pytest_generate_tests(metafunc):
    if "driver" in metafunc.fixturenames:
        metafunc.parametrize("driver", [None, "postgresql+psycopg_async"], ids=["usual", "psycopg"])


def pytest_collection_modifyitems(items):
    """The second driver is PostgreSQL's."""
    given = [getattr(getattr(item, "callspec", None), "params", {}) for item in items]
    items[:] = [
        item
        for item, params in zip(items, given, strict=True)
        if params.get("driver") != "postgresql+psycopg_async" or params["kind"] == "postgresql"
    ]


@pytest.fixture
def engine(db, driver):
    """An AsyncEngine on the test's database. It is disposed of on the test's own loop."""
    options = {"connect_args": {"timeout": 30}} if db.kind == "sqlite" else {}
    return create_async_engine(async_url(db.url, driver), **options)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(test := pyfuncitem.obj):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}

    async def run():
        try:
            await test(**arguments)
        finally:
            if "engine" in arguments:
                await arguments["engine"].dispose()

    asyncio.run(run())
    return True
