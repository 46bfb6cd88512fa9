"""What a row and its entry should say after each event, for each shape of table."""

from dataclasses import dataclass

from looper.ledger.recover import SUSPECT

EXPIRY, GRACE, WAIT, MAX_ATTEMPTS, NEVER = 20, 10, 7, 3, float("inf")


@dataclass
class Row:
    """A row that a time marks, or that is deleted."""

    at: int | None
    level: int = 0
    delivered: bool = False
    # What its entry should say. `seen` is None when it should have none.
    seen: int | None = None
    token: int | None = None
    until: float = 0
    flagged: bool = False
    attempts: int = 0
    deaths: int = 0

    @property
    def time(self):
        return self.at or -1

    def is_due(self, now):
        return self.at is not None and self.at <= now

    def is_fresh(self):
        return not self.token and self.seen != self.time

    def place_in_line(self):
        """In a level, a dead holder's rows go first. The others go by when they last became due."""
        if self.is_fresh():
            return -self.level, self.time
        return -self.level, 0 if self.token or self.deaths else self.until

    def reschedule(self, at):
        self.at = at

    def mark(self):
        self.delivered = True

    def forget(self):
        self.seen, self.token, self.flagged = None, None, False
        self.until = self.attempts = self.deaths = 0

    def poll(self, now):
        """Returns whether the row is claimed."""
        if self.delivered or not self.is_due(now):
            return False
        self.expire(now)
        if self.is_fresh():
            self.forget()
        if self.token or self.until > now:
            return False
        self.seen, self.until, self.attempts = self.time, now + EXPIRY, self.attempts + 1
        return True

    def expire(self, now):
        if self.token and self.until <= now and not self.flagged:
            self.flagged, self.until = True, now + GRACE
        elif self.token and self.until <= now:
            self.until = now + (WAIT if self.deaths > SUSPECT else 0)
            self.token, self.flagged, self.deaths = None, False, self.deaths + 1

    def settle(self, how, now):
        self.token, self.flagged = None, False
        if how == "deliver" and self.time <= now:
            self.mark()
        if self.delivered:
            self.forget()
        elif how == "deliver" or (how == "release" and self.attempts == 1):
            self.start_afresh(now)
        elif how == "release":
            self.attempts, self.until = self.attempts - 1, now
        else:
            self.attempts -= how == "postpone"
            self.until, self.deaths, self.seen = now + WAIT, 0, self.time
            if how == "give up" or (how == "fail" and self.attempts >= MAX_ATTEMPTS):
                self.park()

    def start_afresh(self, now):
        self.forget()

    def park(self):
        self.until, self.deaths = NEVER, 0


class ClearedRow(Row):
    """It is delivered whenever it has no time, and pending again once it gets one."""

    def reschedule(self, at):
        self.at, self.delivered = at, at is None

    def mark(self):
        self.reschedule(None)


class UntimedRow(Row):
    """With no time, it is due."""

    def is_due(self, now):
        return self.time <= now


@dataclass
class StatusRow(Row):
    status: str = "queued"
    parked: bool = False

    def is_fresh(self):
        return super().is_fresh() or (self.parked and self.status != "sending")

    def mark(self):
        self.delivered, self.status = True, "sent"

    def forget(self):
        super().forget()
        self.parked = False

    def poll(self, now):
        if self.status == "failed" and self.token:
            self.expire(now)
            if not self.token:
                self.park()
        someone_elses = self.status == "sending" and self.seen is None
        if self.status == "failed" or someone_elses or not super().poll(now):
            return False
        self.reset_flag()
        return True

    def expire(self, now):
        was_held = self.token
        super().expire(now)
        if was_held and not self.token:
            self.reset_flag()

    def reset_flag(self):
        self.status = "queued" if self.status == "sending" else self.status

    def settle(self, how, now):
        if self.status != "failed":
            super().settle(how, now)
            self.reset_flag()
        elif how == "release":
            self.forget()
        else:
            self.token, self.flagged = None, False
            self.park()

    def start_afresh(self, now):
        self.forget()
        if self.status == "sending":  # it keeps an entry, or it would be someone else's
            self.seen, self.until = self.time, now

    def park(self):
        super().park()
        self.status, self.parked = "failed", True
