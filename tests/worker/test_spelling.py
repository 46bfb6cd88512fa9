"""Options that are misspelt, or set on the wrong class."""

import functools

import pytest

from looper import ConfigError, Delete, Looper, Outbox, Scheduler, TaskWorker, Worker, every
from looper.testing import drain

pytestmark = pytest.mark.only("sqlite")


@pytest.fixture
def mailer(db):
    """A base class that delivers one row."""
    db.add()

    class Mailer(Worker):
        db = staticmethod(lambda: url)
        table = "mailings"

        def deliver(self, row):
            pass

    url = db.url
    return Mailer


def having(base, **attributes):
    return type("App", (base,), attributes)()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *(("concurency", "concurrency"), ("concurrancy", "concurrency"), ("slep", "sleep")),
        *(("Concurrency", "concurrency"), ("timout", "timeout"), ("time_out", "timeout")),
        *(("rtae", "rate"), ("contxt", "context"), ("stop_timeuot", "stop_timeout")),
        *(("stopTimeout", "stop_timeout"), ("max_attemps", "max_attempts"), ("sleeep", "sleep")),
    ],
)
def test_a_near_miss_is_refused_with_the_right_spelling(db, mailer, typed, meant):
    with pytest.raises(ConfigError, match=f"App sets {typed}, .* write {meant},"):
        having(mailer, **{typed: 5}).drain()
    assert db.delivered() == []


def test_a_misspelt_table_is_named_as_that(db):
    with pytest.raises(ConfigError, match="write table,"):
        having(Worker, db=db.url, tabel="mailings", deliver=id).drain()


def test_every_kind_of_looper_is_checked(db):
    class Reports(Scheduler):
        laese = 5

        @every(0.01)
        def report(self):
            self.stop()

    class Plain(Looper):
        stop_timout = 5

        def run(self):
            self.loopme(self.stop, sleep=0)

    with pytest.raises(ConfigError, match=r"sets laese, .* write lease,"):
        Reports().run()
    with pytest.raises(ConfigError, match=r"write loopme\(\.\.\., stop_timeout="):
        Plain().run()
    with pytest.raises(ConfigError, match="write tasks,"):
        having(TaskWorker, db=db.url, taks=[]).drain()


def test_an_applications_own_attributes_are_left_alone(mailer):
    names = (
        "tables rates date timeouts contexts sleepy db2 label content contest sweep sheep stable "
        "currency concurrent least release here smtp_timeout step_timeout min_attempts backlog "
        "scheduled_by delivered_to timed_out TIMEOUT _timout timeout_ rate_limit concurrency2"
    )
    assert having(mailer, **dict.fromkeys(names.split(), 5)).drain().delivered == 1


def test_a_method_or_a_name_that_the_class_uses_is_left_alone(mailer):
    class App(mailer):
        concurency = slep = timout = 5
        twice = slep * 2

        class Context:
            pass

        def contxt(self):
            pass

        @functools.cached_property
        def limit(self):
            return self.timout

        def deliver(self, row):
            assert self.concurency == 5

    assert App().drain().delivered == 1


def test_use_is_seen_in_a_class_with_no_source(mailer):
    names = {"Base": mailer}
    exec("class App(Base):\n timout = 5\n def deliver(self, row): self.timout", names)
    assert names["App"]().drain().delivered == 1


@pytest.mark.parametrize("where", ["class", "instance"])
def test_a_near_miss_is_left_alone_if_the_option_is_set_too(mailer, where):
    worker = having(mailer, concurency=5)
    owner = type(worker) if where == "class" else worker
    owner.concurrency = 2
    assert worker.drain().delivered == 1


@pytest.mark.parametrize(
    "option", [{"delivered": Delete()}, {"null_is_due": True}, {"order_by": "id desc"}], ids=str
)
def test_a_tables_option_on_the_worker_is_refused_unless_the_table_has_it(mailer, option):
    [name] = option
    with pytest.raises(ConfigError, match=f"{name} is the table's option"):
        having(mailer, **option).drain()
    assert drain(having(mailer, table=Outbox("mailings", **option), **option)).delivered == 1


@pytest.mark.parametrize(
    "own", [{"delivered": 0}, {"delivered": []}, {"order_by": len}, {"order_by": 3}], ids=str
)
def test_a_workers_own_attribute_may_have_the_name_of_a_tables_option(mailer, own):
    assert having(mailer, **own).drain().delivered == 1


def test_an_order_that_the_worker_uses_is_its_own(mailer):
    class App(mailer):
        order_by = "recipient"
        table = Outbox("mailings", order_by=f"{order_by} desc")

    assert App().drain().delivered == 1
