"""Three schedules in one process: `python schedules.py`, or `looper start schedules:Jobs`.

With DATABASE_URL set, run it on as many hosts as you like: each tick runs on one of them.
"""

import os

import looper
from looper import Scheduler, cron, every


class Jobs(Scheduler):
    db = os.environ.get("DATABASE_URL")

    @every(float(os.environ.get("POLL_SECONDS", 15)))
    def poll_prices(self):
        print("polled prices")

    @cron("0 3 * * *", timezone="Europe/Berlin")
    def expire_sessions(self):
        print("expired sessions")

    @cron("@weekly")
    def send_digest(self):
        print("sent the digest")


if __name__ == "__main__":
    looper.main(Jobs)
