"""Tables shaped like those of real applications, and what should be suggested for each."""

import time
from dataclasses import dataclass, field

from tests.table.support import create

PAST, LATER, FUTURE = "2020-01-02 03:04:05", "2021-06-07 08:09:10", "2037-01-02 03:04:05"
THEN, SOON = 1_600_000_000, int(time.time()) + 10**6
SECRET = "private-text"


@dataclass
class Shape:
    """`rows` fill the columns in `filled`, and `due` has the keys that go, in order."""

    columns: str
    filled: str
    rows: list[tuple]
    declared: list[str]
    due: list
    asked: list[str] = field(default_factory=list)

    def create(self, db, name):
        create(db, name, self.columns + ", payload TEXT")
        names = self.filled.split()
        values = ", ".join(f":v{n}" for n in range(len(names)))
        db.execute(
            f"INSERT INTO {name} ({', '.join(names)}, payload) VALUES ({values}, '{SECRET}')",
            [{f"v{n}": value for n, value in enumerate(row)} for row in self.rows],
        )


UTC = "timezone='UTC'"
SHAPES = {
    "laravel_jobs": Shape(
        "{id}, queue VARCHAR(99), attempts SMALLINT, reserved_at INT, available_at INT NOT NULL, "
        "created_at INT NOT NULL",
        "queue reserved_at available_at created_at",
        [(SECRET, None, THEN, THEN), (SECRET, THEN, THEN, THEN), (SECRET, None, SOON, THEN)],
        ["scheduled_at='available_at'", "delivered=Delete()"],
        [1, 2],
        ["where='reserved_at IS NULL'", "'queue' may name a queue"],
    ),
    "messenger_messages": Shape(
        "{id}, headers TEXT, queue_name VARCHAR(99), created_at {time} NOT NULL, "
        "available_at {time} NOT NULL, delivered_at {time}",
        "created_at available_at delivered_at",
        [(PAST, PAST, None), (PAST, PAST, LATER), (PAST, FUTURE, None)],
        ["scheduled_at='available_at'", UTC, "delivered=Delete()"],
        [1, 2],
        ["where='delivered_at IS NULL'"],
    ),
    "drupal_queue": Shape(
        "{id}, name VARCHAR(99), expire INT NOT NULL DEFAULT 0, created INT NOT NULL DEFAULT 0",
        "name expire created",
        [(SECRET, 0, THEN), (SECRET, SOON, THEN)],
        ["scheduled_at=None", "delivered=Delete()"],
        [1, 2],
        ["'expire' may mean", "'name' may name a queue"],
    ),
    "mdl_task_adhoc": Shape(
        "{id}, nextruntime BIGINT NOT NULL, faildelay BIGINT, timecreated BIGINT, "
        "timestarted BIGINT",
        "nextruntime timecreated",
        [(THEN + 1, THEN), (THEN, THEN), (SOON, THEN)],
        ["scheduled_at='nextruntime'", "delivered=Delete()"],
        [2, 1],
        ["where='timestarted IS NULL'"],
    ),
    "delayed_jobs": Shape(
        "{id}, priority INT NOT NULL DEFAULT 0, attempts INT, run_at {time}, locked_at {time}, "
        "failed_at {time}, locked_by VARCHAR(99), created_at {time}",
        "run_at failed_at",
        [(PAST, None), (PAST, LATER), (FUTURE, None)],
        ["scheduled_at='run_at'", UTC, "delivered=Delete()"],
        [1, 2],
        ["where='locked_at IS NULL'", "where='failed_at IS NULL'", "order_by='priority desc'"],
    ),
    "mailer_message": Shape(
        "{id}, when_added {time} NOT NULL, priority SMALLINT NOT NULL, retry_count INT",
        "when_added priority retry_count",
        [(PAST, 3, 0), (PAST, 1, 2)],
        ["scheduled_at=None", "delivered=Delete()"],
        [1, 2],
        ["order_by='priority',  # lowest first", "order_by='priority desc',  # highest first"],
    ),
    "outboxevent": Shape(
        "id VARCHAR(36) PRIMARY KEY, aggregatetype VARCHAR(99), aggregateid VARCHAR(99), "
        "type VARCHAR(99)",
        "id type",
        [("b", SECRET), ("a", SECRET)],
        ["scheduled_at=None", "delivered=Delete()"],
        ["a", "b"],
        ["may not go in the order"],
    ),
    "outbox_with_random_keys": Shape(
        "id VARCHAR(36) PRIMARY KEY, created_at {time}, published BOOLEAN NOT NULL",
        "id created_at published",
        [("b", PAST, False), ("a", LATER, False), ("c", PAST, True)],
        ["scheduled_at=None", "delivered=Flag('published')", "order_by='created_at'"],
        ["b", "a"],
    ),
    "mail_mail": Shape(
        "{id}, state VARCHAR(20), scheduled_date {time}, create_date {time}, write_date {time}",
        "state scheduled_date",
        [
            *(("outgoing", None), ("outgoing", FUTURE), ("sent", None), ("sent", PAST)),
            *(("exception", PAST), ("cancel", PAST)),
        ],
        [
            *("scheduled_at='scheduled_date'", UTC, "null_is_due=True"),
            "delivered=Flag('state', pending='outgoing', done='sent', failed='exception')",
        ],
        [1],
        ["'cancel' (1) are left alone"],
    ),
    "actionscheduler_actions": Shape(
        "{id}, status VARCHAR(20) NOT NULL, scheduled_date_local {time}, "
        "scheduled_date_gmt {time}, schedule TEXT, last_attempt_gmt {time}, "
        "claim_id BIGINT NOT NULL DEFAULT 0",
        "status scheduled_date_gmt schedule",
        [(s, PAST, SECRET) for s in ("pending", "in-progress", "complete", "failed", "canceled")],
        [
            *("scheduled_at='scheduled_date_gmt'", UTC),
            "delivered=Flag('status', pending='pending', done='complete', running='in-progress', "
            "failed='failed')",
        ],
        [1],
        ["where='coalesce(claim_id, 0) = 0'"],
    ),
    "campaigns": Shape(
        "{id}, send_at {time}, status VARCHAR(20) NOT NULL DEFAULT 'draft', to_send INT, sent INT, "
        "started_at {time}",
        "status send_at sent",
        [("scheduled", PAST, 0), ("draft", None, 0), ("running", PAST, 7), ("finished", PAST, 900)],
        [
            *("scheduled_at='send_at'", UTC),
            "delivered=Flag('status', pending='scheduled', done='finished', running='running')",
        ],
        [1],
        ["'draft' (1) are left alone", "null_is_due=True"],
    ),
    "cap_published": Shape(
        "{id}, version VARCHAR(20), retries INT, added {time} NOT NULL, expiresat {time}, "
        "statusname VARCHAR(40) NOT NULL",
        "statusname added expiresat",
        [
            *(("Scheduled", PAST, None), ("Queued", PAST, None), ("Succeeded", PAST, FUTURE)),
            *(("Failed", PAST, FUTURE), ("Delayed", PAST, FUTURE)),
        ],
        [
            "scheduled_at=None",
            "delivered=Flag('statusname', pending=['Queued', 'Scheduled'], done='Succeeded', "
            "failed='Failed')",
        ],
        [1, 2],
        ["'Delayed' (1) are left alone", "'expiresat' may mean", "an earlier step"],
    ),
    "message_queue": Shape(
        "{id}, success BOOLEAN, status VARCHAR(99) NOT NULL, date_published {time}, "
        "scheduled_date {time}, last_attempt {time}, date_sent {time}",
        "status success date_published scheduled_date date_sent",
        [
            ("pending", False, PAST, PAST, None),
            ("rescheduled", False, PAST, LATER, None),
            ("sent", True, PAST, PAST, LATER),
        ],
        [
            *("scheduled_at='scheduled_date'", UTC),
            "delivered=Flag('status', pending=['pending', 'rescheduled'], done='sent')",
            "delivered_at='date_sent'",
        ],
        [1, 2],
        ["'success' is named like a mark too"],
    ),
    "civicrm_mailing_job": Shape(
        "{id}, scheduled_date {time}, start_date {time}, end_date {time}, status VARCHAR(12)",
        "status scheduled_date end_date",
        [("Scheduled", PAST, None), ("Complete", PAST, LATER), ("Paused", PAST, None)],
        [
            *("scheduled_at='scheduled_date'", UTC),
            "delivered=Flag('status', pending='Scheduled', done='Complete')",
            "delivered_at='end_date'",
        ],
        [1],
        ["'Paused' (1)"],
    ),
    "wagtailcore_revision": Shape(
        "{id}, created_at {time} NOT NULL, approved_go_live_at {time}, object_id VARCHAR(99)",
        "created_at approved_go_live_at",
        [(PAST, None), (PAST, PAST), (PAST, FUTURE)],
        ["scheduled_at='approved_go_live_at'", UTC, "delivered=Clear()"],
        [2],
        ["Clear() is suggested because no mark was found"],
    ),
    "reindex_queue": Shape(
        "{id}, revision INT NOT NULL, dirty BOOLEAN NOT NULL",
        "revision dirty",
        [(1, False), (4, True)],
        ["scheduled_at=None", "delivered=Flag('dirty', pending=True, done=False)"],
        [2],
        ["version='revision'"],
    ),
    "legacy": Shape(
        "message_no INT NOT NULL UNIQUE, send_time VARCHAR(30), sent CHAR(1) NOT NULL",
        "message_no send_time sent",
        [(7, "2020-01-02T03:04:05Z", "0"), (8, "2037-01-02T03:04:05Z", "0"), (9, None, "1")],
        [
            *("key='message_no'", "scheduled_at='send_time'"),
            "delivered=Flag('sent', pending='0', done='1')",
        ],
        [7],
        ["Nothing shows what NULL means"],
    ),
    "reminders": Shape(
        "{id}, remind_at BIGINT NOT NULL, sent_at BIGINT, last_run_at BIGINT, status INT",
        "remind_at sent_at status",
        [(THEN, None, 3), (THEN, THEN, 4)],
        ["scheduled_at='remind_at'", "delivered_at='sent_at'"],
        [1],
        ["'status' may be a status too, with 3 (1), 4 (1)"],
    ),
}

POST_OFFICE = Shape(
    "{id}, status SMALLINT, priority SMALLINT, created {time}, scheduled_time {time}, "
    "expires_at {time}",
    "status scheduled_time",
    [(0, None), (0, PAST), (2, None), (2, PAST), (2, FUTURE), (1, None)],
    [],
    [4],
)
