"""What importing Looper costs, and what a type checker sees."""

import sys

import pytest

import looper
from tests.support import ROOT

TYPED = """
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from looper import Outbox, Worker, next_for_delivery

class Base(DeclarativeBase): ...

class Mailing(Base):
    __tablename__ = "mailings"
    id: Mapped[int] = mapped_column(primary_key=True)

for claim in next_for_delivery("url", Mailing):
    with claim as mailing:
        reveal_type(mailing)
with next_for_delivery("url", Outbox(Mailing, lease=5))[0] as described:
    reveal_type(described)
with next_for_delivery("url", Outbox("mailings"))[0] as row:
    reveal_type(row)

class Mailer(Worker):
    db = "url"
    table = Mailing
    sleep = 0.5

    async def deliver(self, mailing: Mailing) -> None: ...

class Typed(Worker[Mailing]):
    table = Outbox(Mailing)

    def deliver(self, mailing: Mailing) -> None: ...
    def context(self) -> object: ...

class Late(Worker):
    @staticmethod
    def db() -> str:
        return "url"

class Wrong(Worker[Mailing]):
    db = 5  # type: ignore[assignment]
    table = Base  # type: ignore[assignment]
    concurrency = "4"  # type: ignore[assignment]

    def deliver(self, row: str) -> None: ...  # type: ignore[override]

def send(text: str) -> None: ...

Worker("url", "mailings", deliver=lambda row: row.anything)
Worker("url", Mailing, deliver=send)  # type: ignore[arg-type]
Worker("url", Mailing, sleep="1s")  # type: ignore[arg-type]
"""


def test_the_loop_imports_neither_sqlalchemy_nor_click(spawn):
    script = """
        import sys
        from looper import Looper
        looper = Looper()
        looper.loopme(looper.stop)
        assert not {"sqlalchemy", "click"} & sys.modules.keys()
    """
    spawn(script).ends()


def test_a_worker_on_a_plain_table_does_not_import_the_orm(db, spawn):
    script = """
        import sys, looper
        assert looper.Worker(sys.argv[1], "mailings", deliver=id).drain().delivered == 1
        assert "sqlalchemy.orm" not in sys.modules
    """
    db.add()
    spawn(script, db.url).ends()


def test_importing_and_running_a_loop_changes_nothing_in_the_program(spawn):
    script = """
        import asyncio, gc, logging, os, signal, sys, threading, warnings

        def surroundings():
            return [
                (gc.isenabled(), gc.get_threshold(), list(gc.callbacks)),
                (list(warnings.filters), dict(vars(warnings))),
                (sys.excepthook, sys.unraisablehook, threading.excepthook, sys.stdout, sys.stderr),
                (list(logging.root.handlers), logging.root.level, logging.getLoggerClass()),
                [signal.getsignal(number) for number in signal.valid_signals()],
                (signal.set_wakeup_fd(-1), dict(os.environ), os.getcwd(), list(sys.path)),
            ]

        before = surroundings()
        from looper import Looper, main
        looper = Looper()

        async def work():
            looper.stop()
            raise ValueError

        looper.loopme(work)
        assert surroundings() == before
    """
    spawn(script).ends()


@pytest.mark.parametrize(
    ("package", "use", "extra"),
    [
        ("greenlet", "looper.next_for_delivery('sqlite+aiosqlite:///app.db', 'mails')", "asyncio"),
        ("greenlet", "asyncio.run(looper.asyncio.drain(looper.Worker()))", "asyncio"),
        ("django", "import looper.django", "django"),
    ],
)
def test_a_missing_extra_is_named(spawn, package, use, extra):
    script = f"import sys; sys.modules[{package!r}] = None\nimport asyncio, looper.asyncio\n{use}"
    assert spawn(script).ends(1).strip().endswith(f"pip install 'looper-worker[{extra}]'")


def test_every_export_resolves():
    assert all(type(getattr(looper, name)).__name__ != "module" for name in looper.__all__)


def test_a_type_checker_sees_the_row(spawn, tmp_path):
    """Under --strict, an `ignore` that hides no error is itself one."""
    (tmp_path / "app.py").write_text(TYPED)
    mypy = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "app.py"]
    output = spawn(mypy, env={"MYPYPATH": str(ROOT)}).ends(timeout=170)
    assert output.count('Revealed type is "app.Mailing"') == 2 and "row.Row[" in output
