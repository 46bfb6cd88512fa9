"""Send mail in batches, urgent mail first, within the provider's rate on all hosts together.

    CREATE TABLE mails (id bigserial PRIMARY KEY, recipient text NOT NULL, body text NOT NULL,
                        priority int NOT NULL DEFAULT 0,
                        scheduled_at timestamptz DEFAULT now(), delivered_at timestamptz);
    CREATE INDEX ON mails (priority DESC, scheduled_at, id) WHERE delivered_at IS NULL;

DATABASE_URL=postgresql://app@localhost/app MAIL_API=https://... python examples/mail_batches.py
"""

import json
import os
from urllib.request import Request, urlopen

from looper import GiveUp, Limit, Outbox, Worker, current_claim


class Mailer(Worker):
    db = os.environ["DATABASE_URL"]
    table = Outbox("mails", order_by="priority desc", limit=Limit(rate=14))
    batch_size = 50
    concurrency = 4

    def deliver_batch(self, mails):
        body = json.dumps([{"to": mail.recipient, "text": mail.body} for mail in mails])
        with urlopen(Request(os.environ["MAIL_API"], body.encode()), timeout=10) as response:
            results = json.load(response)
        for mail, result in zip(mails, results, strict=True):
            if result == "rejected":
                current_claim(mail).fail(GiveUp("the address was rejected"))
            elif result != "sent":
                current_claim(mail).fail(result)


Mailer().run()
