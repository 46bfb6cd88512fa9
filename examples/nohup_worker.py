"""A worker that outlives your terminal. `kill` stops it after the row in hand.

DATABASE_URL=sqlite:///app.db nohup python examples/nohup_worker.py &
"""

import os

from looper import Outbox, Worker

MAILINGS = Outbox("mailings", timezone="UTC")  # the zone in which your application stores times


def deliver(mailing):
    print(f"delivering mailing {mailing.id}", flush=True)


Worker(os.environ["DATABASE_URL"], MAILINGS, deliver=deliver).run()
