"""A webhook outbox. Run it with: uvicorn app:app --workers 2"""

import asyncio
import os
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Annotated, Any

import httpx
from fastapi import Body, Depends, FastAPI, Request
from sqlalchemy import JSON, DateTime, Index
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from looper import Outbox, Postpone, Worker

engine = create_async_engine(os.environ.get("DATABASE_URL", "sqlite+aiosqlite:///webhooks.db"))
SUBSCRIBER = os.environ.get("SUBSCRIBER_URL", "http://127.0.0.1:9000/hook")


class Base(DeclarativeBase):
    pass


class Webhook(Base):
    __tablename__ = "webhooks"
    __table_args__ = (
        Index("webhooks_due", "delivered_at", "scheduled_at", "id"),
        {"sqlite_autoincrement": True},
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    payload: Mapped[dict[str, Any]] = mapped_column(JSON)
    scheduled_at: Mapped[datetime] = mapped_column(DateTime(timezone=True))
    delivered_at: Mapped[datetime | None] = mapped_column(DateTime(timezone=True))


class Webhooks(Worker):
    db = engine
    table = Outbox(Webhook, timezone="UTC")  # SQLite and MySQL store the time without its zone
    concurrency = 20
    timeout = 30

    def __init__(self, client):
        super().__init__()
        self.client = client

    async def deliver(self, webhook):
        headers = {"Idempotency-Key": str(webhook.id)}
        response = await self.client.post(SUBSCRIBER, json=webhook.payload, headers=headers)
        if response.status_code == 429:
            raise Postpone(retry_after(response))
        response.raise_for_status()


def retry_after(response):
    """The seconds that the subscriber asks for, from one to an hour."""
    value, seconds = response.headers.get("Retry-After", ""), 60
    with suppress(ValueError, TypeError):
        if value.isdigit():
            seconds = int(value)
        else:
            seconds = (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds()
    return min(max(seconds, 1), 3600)


@asynccontextmanager
async def lifespan(app):
    async with httpx.AsyncClient() as client, Webhooks(client).background() as webhooks:
        yield {"client": client, "webhooks": webhooks}
    await engine.dispose()


app = FastAPI(lifespan=lifespan)


async def get_session():
    async with AsyncSession(engine, expire_on_commit=False) as session:
        yield session


@app.post("/events", status_code=202)
async def publish(
    request: Request,
    payload: Annotated[dict[str, Any], Body()],
    session: Annotated[AsyncSession, Depends(get_session)],
):
    session.add(webhook := Webhook(payload=payload, scheduled_at=datetime.now(UTC)))
    await session.commit()
    request.state.webhooks.wake()
    return {"id": webhook.id}


@app.get("/subscriber")
async def check_subscriber(request: Request):
    response = await request.state.client.head(SUBSCRIBER)
    return {"status": response.status_code}


async def create_tables():
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    await engine.dispose()


if __name__ == "__main__":
    asyncio.run(create_tables())
