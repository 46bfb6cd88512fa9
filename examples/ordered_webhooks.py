"""Send each endpoint's events in order. Run as many copies as you like, on any hosts.

    CREATE TABLE events (id bigserial PRIMARY KEY, url text NOT NULL, body text NOT NULL,
                         scheduled_at timestamptz DEFAULT now(), delivered_at timestamptz);
    CREATE INDEX ON events (url, scheduled_at, id) WHERE delivered_at IS NULL;
    CREATE INDEX ON events (scheduled_at, id) WHERE delivered_at IS NULL;

DATABASE_URL=postgresql://app@localhost/app python examples/ordered_webhooks.py
"""

import os
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from looper import Outbox, Postpone, Worker


class Webhooks(Worker):
    db = os.environ["DATABASE_URL"]
    table = Outbox("events", group_by="url", in_order=True)
    concurrency = 10
    sleep = 0.2

    def deliver(self, event):
        headers = {"Content-Type": "application/json", "Idempotency-Key": str(event.id)}
        try:
            urlopen(Request(event.url, event.body.encode(), headers), timeout=10).close()
        except HTTPError as error:
            if error.code != 429:
                raise  # the event is retried, and the endpoint's later ones wait for it
            wait = error.headers.get("Retry-After", "")
            raise Postpone(int(wait) if wait.isdecimal() else 30, scope="group") from None


Webhooks().run()
