"""`DaemonCommand`, through the example's manage.py."""

import contextlib
import json
import os
import signal
import sys
import textwrap

import pika
import pytest

from tests.django import rabbitmq
from tests.django.conftest import django_database
from tests.servers import NotInstalled, free_port
from tests.support import Database, eventually


@pytest.fixture
def manage(copy, spawn, tmp_path):
    copy("examples/django_shop")
    env = {"LOOPER_STATE_DIR": str(tmp_path / "state")}
    command = [sys.executable, tmp_path / "manage.py"]
    yield lambda *words, **options: spawn(command, *words, env=env, **options)
    for file in tmp_path.rglob("*.pid"):
        with contextlib.suppress(ProcessLookupError, ValueError):
            os.kill(int(file.read_text()), signal.SIGKILL)


@pytest.fixture
def command(manage, tmp_path):
    """Add the management command `probe`, with this class body."""

    def write(body):
        header = "import asyncio, time\nfrom looper.django import DaemonCommand\n"
        members = textwrap.indent(textwrap.dedent(body), "    ")
        code = f"{header}class Command(DaemonCommand):\n{members}"
        (tmp_path / "shop/management/commands/probe.py").write_text(code)

    return write


@pytest.fixture
def broker(tmp_path_factory):
    try:
        with rabbitmq.broker(tmp_path_factory.mktemp("rabbitmq")) as url:
            yield url
    except NotInstalled as error:
        pytest.skip(f"{error}, so the RabbitMQ consumer is not tested")


@pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")
def test_no_message_is_lost_across_restarts(manage, settings, broker, tmp_path):
    settings(BROKER_URL=broker)
    manage("migrate").ends()
    shop = Database("sqlite", f"sqlite:///{tmp_path / 'shop.sqlite3'}")
    urls = []

    def stored():
        return shop.column("SELECT url FROM shop_link")

    with pika.BlockingConnection(pika.URLParameters(broker)) as connection:
        channel = connection.channel()
        channel.queue_declare("links", durable=True)
        channel.confirm_delivery()

        def publish():
            urls.append(f"https://example.com/{len(urls)}")
            channel.basic_publish("", "links", urls[-1])

        assert "started" in manage("linkconsumer", "start").ends()
        first = (tmp_path / "run/linkconsumer.pid").read_text()
        restart = manage("linkconsumer", "restart")
        eventually(lambda: publish() or restart.poll() is not None, 60)
        restart.ends()
        report = json.loads(manage("linkconsumer", "status", "--json", cwd="/").ends())
        assert report["state"] == "running" and report["pid"] != int(first)
        eventually(lambda: sorted(stored()) == sorted(urls), 60)

        # Stop it in the middle of a message, which then waits for the database's lock.
        with shop.engine.connect() as lock:
            lock.exec_driver_sql("BEGIN IMMEDIATE")
            publish()
            eventually(
                lambda: not channel.queue_declare("links", passive=True).method.message_count
            )
            stop = manage("linkconsumer", "stop")
            assert "stopped" in stop.ends()
        assert urls[-1] not in stored()

    assert "stopped" in manage("linkconsumer", "status").ends(3)
    assert f"stored {urls[0]}\n" in (tmp_path / "log/linkconsumer.out").read_text()
    assert (tmp_path / "log/linkconsumer.err").read_text().count("loop.stopped") == 2

    foreground = manage("linkconsumer")
    foreground.says(f"stored {urls[-1]}")
    foreground.terminate()
    assert "Traceback" not in foreground.ends()


def test_a_start_that_fails_shows_why(manage, settings):
    settings(BROKER_URL=f"amqp://guest:guest@127.0.0.1:{free_port()}/")
    assert "AMQPConnectionError" in manage("linkconsumer", "start").ends(1)
    manage("linkconsumer", "status").ends(3)


def test_a_worker_command_from_migrate_to_stop(manage, settings, empty, tmp_path):
    settings(DATABASES={"default": django_database(empty)})
    manage("migrate").ends()
    assert empty.column("SELECT count(*) FROM looper_shop_mailing_delivered_at") == [0]
    assert "No changes" in manage("makemigrations", "--check").ends()

    def mail(name):
        values = f"'{name}@example.com', 'Hello', '2020-01-01 00:00:00'"
        empty.execute(
            f"INSERT INTO shop_mailing (recipient, subject, scheduled_at) VALUES ({values})"
        )

    log = tmp_path / "mailer.log"
    mail("ann")
    manage("mailer", "start", "--stderr", log).ends()
    eventually(lambda: "To: ann@example.com" in log.read_text())
    assert "paused" in manage("mailer", "pause").ends()
    assert "mailer:Command: paused" in manage("mailer", "status").ends()
    assert "stopped" in manage("mailer", "stop").ends()
    assert "unindexed" not in log.read_text()

    mail("bob")
    assert json.loads(manage("mailer", "table", "status", "--json").ends())["due"] == 1
    assert "To: bob@example.com" in manage("mailer", "drain").ends()
    assert empty.column("SELECT id FROM shop_mailing WHERE delivered_at IS NULL") == []


@pytest.mark.only("sqlite")
def test_a_worker_command_runs_in_several_processes(manage, settings, empty, tmp_path):
    settings(DATABASES={"default": django_database(empty)})
    manage("migrate").ends()
    called = "from django.core.management import call_command as c; c('mailer', 'restart')"
    manage("mailer", "start", "--processes", 2).ends()
    manage("shell", "-c", called).ends()  # whose daemon runs another program
    status = json.loads(manage("mailer", "status", "--json").ends())
    assert [each["state"] for each in status["processes"]] == ["running", "running"]
    values = "'ann@example.com', 'Hello', '2020-01-01 00:00:00'"
    empty.execute(f"INSERT INTO shop_mailing (recipient, subject, scheduled_at) VALUES ({values})")
    eventually(lambda: empty.column("SELECT id FROM shop_mailing WHERE delivered_at IS NOT NULL"))
    assert "stopped" in manage("mailer", "stop").ends()


def test_the_examples_own_tests_pass(manage, settings, empty):
    settings(DATABASES={"default": django_database(empty)})
    assert "OK" in manage("test").ends()


@pytest.mark.parametrize(
    "body",
    [
        "def handle_daemon(self, **_):\n print('up'); time.sleep(600)",
        "async def handle_daemon(self, **_):\n print('up'); await asyncio.sleep(600)",
    ],
    ids=["def", "async def"],
)
def test_term_ends_a_handle_daemon_that_blocks(manage, command, body):
    command(f"{body}\ndef on_stop(self): print('tidied')")
    process = manage("probe")
    process.says("up\n")
    process.terminate()
    assert "tidied" in process.ends()


@pytest.mark.parametrize(
    "body",
    [
        "def handle_daemon(self, **_): self.loopme(self.work)",
        "def handle_daemon(self, **_):\n while self.running: self.work()",
        "def handle_daemon(self, **_): self.work()\ndef on_stopping(self): pass",
    ],
    ids=["loopme", "running", "on_stopping"],
)
def test_term_lets_work_finish_that_will_notice_it(manage, command, body, tmp_path):
    work = """
        def work(self):
            import os
            print("up")
            while not os.path.exists("go"):
                time.sleep(0.01)
            print("finished")
    """
    command(body + textwrap.dedent(work))
    process = manage("probe")
    process.says("up\n")
    process.terminate()
    process.says("loop.stopping")
    (tmp_path / "go").touch()
    assert "finished" in process.ends()


def test_stop_timeout_ends_what_on_stopping_does_not(manage, command):
    command("""
        stop_timeout = 0.2
        def handle_daemon(self, **_): print("up"); time.sleep(600)
        def on_stopping(self): pass
    """)
    process = manage("probe")
    process.says("up\n")
    process.terminate()
    assert "stop_timeout" in process.ends(1)


@pytest.mark.only("postgresql")
def test_loopme_gets_a_new_connection_and_an_empty_query_log(manage, command, settings, empty):
    settings(DEBUG=True, DATABASES={"default": django_database(empty)})
    command("""
        steps = ["1", "pg_terminate_backend(pg_backend_pid())", "2", "3"]

        def handle_daemon(self, **_):
            self.loopme(self.work, sleep=0)

        def work(self):
            from django.db import connection
            connection.cursor().execute("SELECT " + self.steps.pop(0))
            if not self.steps:
                print([query["sql"] for query in connection.queries])
                self.stop()
    """)
    output = manage("probe").ends()
    assert output.count("loop.failed") == 1 and "['SELECT 3']" in output


@pytest.mark.only("postgresql")
def test_no_check_is_asked_of_a_connection_that_is_being_opened(manage, command, settings, empty):
    settings(DATABASES={"default": django_database(empty)})
    command("""
        def handle_daemon(self, **_):
            from django.db import connection
            connection.cursor().execute("SELECT 1")
            connection.close()
            connect = connection.get_new_connection
            connection.get_new_connection = lambda params: time.sleep(1.3) or connect(params)
            connection.cursor().execute("SELECT 1")
            print("reconnected")
    """)
    assert "reconnected" in manage("probe").ends()


@pytest.mark.only("postgresql", "mariadb")
def test_someone_elses_loop_gets_a_new_connection_after_one_dropped_while_idle(
    manage, command, settings, empty
):
    settings(DATABASES={"default": django_database(empty)})
    ask = empty.pick(postgresql="SELECT pg_backend_pid()", mariadb="SELECT connection_id()")
    end = empty.pick(postgresql="SELECT pg_terminate_backend(%s, 5000)", mariadb="KILL %s")
    command(f"""
        def handle_daemon(self, **_):
            from django.db import connection, connections, transaction
            from tests.support import eventually

            def session():
                with transaction.atomic(), connection.cursor() as cursor:
                    cursor.execute({ask!r})
                    return cursor.fetchone()[0]

            first = session()
            connections.create_connection("default").cursor().execute({end!r}, [first])
            eventually(lambda: not connection.health_check_done)
            print("replaced:", session() != first)
    """)
    assert "replaced: True" in manage("probe").ends()


def test_options_beat_attributes_and_the_commands_own_are_kept(manage, command, tmp_path):
    command("""
        pidfile = "attribute.pid"
        stdout = "attribute.out"

        def add_arguments(self, parser):
            parser.add_argument("queue")
            parser.add_argument("--user")

        def handle_daemon(self, *args, **options):
            self.loopme(lambda: self.stdout.write(options["queue"] + options["user"]))
    """)
    where = ["--pidfile", "option.pid"]
    manage("probe", "start", "jobs", "--user=/ann", "--stdout", "option.out", *where).ends()
    eventually(lambda: (tmp_path / "option.out").read_text() == "jobs/ann\n")
    assert not list(tmp_path.glob("attribute.*"))
    assert "required: queue" in manage("probe", "stop").ends(2)
    assert "stopped" in manage("probe", "stop", "jobs", *where).ends()


def test_call_command_runs_inline_and_raises_for_a_failed_verb(manage, command):
    command("def handle_daemon(self, **_): self.stdout.write('ran')")
    code = """
        import io
        from django.core.management import CommandError, call_command
        call_command("probe", stdout=(out := io.StringIO()))
        print(repr(out.getvalue()))
        try:
            call_command("probe", "status")
        except CommandError as error:
            print("status", error.returncode)
    """
    output = manage("shell", "-c", textwrap.dedent(code)).ends()
    assert "'ran\\n'" in output and "status 3" in output


def test_mistakes_are_named(manage, command, tmp_path):
    command("pass")
    assert "needs a handle_daemon" in manage("probe").ends(1)
    assert "invalid choice: 'pause'" in manage("linkconsumer", "pause").ends(2)
    mailer = tmp_path / "shop/management/commands/mailer.py"
    mailer.write_text(mailer.read_text().replace("DaemonCommand, Worker", "Worker, DaemonCommand"))
    assert "put DaemonCommand first" in manage("mailer").ends(1)


OWN_PROCESS = """
    import os
    imported_by = os.getpid()

    def add_arguments(self, parser):
        parser.add_argument("--queue")

    def handle_daemon(self, **options):
        import os
        self.loopme(lambda: print(options["queue"], self.imported_by == os.getpid()))
"""


@pytest.mark.parametrize("verb", ["start", "restart"])
def test_a_started_command_is_a_new_interpreter(manage, command, tmp_path, verb):
    command(OWN_PROCESS)
    manage("probe", verb, "--queue", "mail", "--stdout", "out").ends()
    assert eventually((tmp_path / "out").read_text) == "mail True\n"


def test_call_command_starts_a_daemon_and_leaves_its_caller_alone(manage, command, tmp_path):
    command(OWN_PROCESS + "    stdout = 'out'")
    code = """
        import io
        from django.core.management import call_command
        from django.db import connection, transaction
        print("ran", file=open("runs", "a"), flush=True)
        with transaction.atomic():
            call_command("probe", "start", queue="mail", stdout=io.StringIO())
            connection.cursor().execute("SELECT 1")
    """
    manage("shell", "-c", textwrap.dedent(code)).ends()
    assert eventually((tmp_path / "out").read_text) == "mail True\n"
    assert (tmp_path / "runs").read_text() == "ran\n"
    assert "probe:Command: stopped" in manage("probe", "stop").ends()


def test_help_lists_every_verb(manage):
    assert "pause,resume,drain,table,web}" in manage("mailer", "--help").ends()
    assert "drain" not in manage("linkconsumer", "--help").ends()
