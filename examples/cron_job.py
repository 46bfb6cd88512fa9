"""A job that you already have, with only the helper added. Overlapping runs are safe.

DATABASE_URL=sqlite:///app.db python examples/cron_job.py
"""

import os

from looper import Outbox, next_for_delivery

MAILINGS = Outbox("mailings", timezone="UTC")  # the zone in which your application stores times


def send(mailing):
    if "@" not in mailing.recipient:
        raise ValueError("not an address")
    print(f"sent mailing {mailing.id}")


while claims := next_for_delivery(os.environ["DATABASE_URL"], MAILINGS, limit=20):
    for claim in claims:
        try:
            with claim as mailing:
                send(mailing)
        except ValueError:
            continue  # it is logged and recorded, and a later run tries again
