"""Run with pytest, after `python app.py`. Nothing that a test writes is kept."""

import httpx
import pytest
from app import Webhooks, app, engine, get_session
from sqlalchemy.ext.asyncio import AsyncSession

from looper.asyncio import drain

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def session():
    async with engine.connect() as connection, connection.begin() as transaction:
        async with AsyncSession(connection, expire_on_commit=False) as session:
            app.dependency_overrides[get_session] = lambda: session
            yield session
        await transaction.rollback()
    await engine.dispose()


def client_for(worker):
    """Calls the application without its lifespan, which would start a worker of its own."""

    async def with_state(scope, receive, send):
        await app(scope | {"state": {"webhooks": worker}}, receive, send)

    return httpx.AsyncClient(transport=httpx.ASGITransport(with_state), base_url="http://app")


async def test_an_event_reaches_the_subscriber(session):
    sent = []
    subscriber = httpx.MockTransport(lambda request: sent.append(request) or httpx.Response(200))
    worker = Webhooks(httpx.AsyncClient(transport=subscriber))
    await client_for(worker).post("/events", json={"name": "paid"})
    assert (await drain(worker, db=session)).delivered == 1
    assert b"paid" in sent[0].content
