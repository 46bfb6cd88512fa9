"""Twenty messages at a time, a thread each, from a MariaDB table with `sent = 0` and no times.

CREATE TABLE messages (
    id INT AUTO_INCREMENT PRIMARY KEY,
    phone VARCHAR(20) NOT NULL,
    body TEXT NOT NULL,
    sent TINYINT(1) NOT NULL DEFAULT 0,
    INDEX (sent, id)
);

DATABASE_URL=mysql://user:password@localhost/app python examples/sms_flags.py
"""

import os
import sys
import threading
import time

from looper import Flag, Outbox, Worker


class Sender(Worker):
    db = os.environ["DATABASE_URL"]
    table = Outbox("messages", scheduled_at=None, delivered=Flag("sent"))
    concurrency = 20

    def deliver(self, message):
        time.sleep(0.5)  # your call to the SMS gateway goes here
        sys.stdout.write(f"sent {message.id} on {threading.current_thread().name}\n")


if __name__ == "__main__":
    Sender().run()
