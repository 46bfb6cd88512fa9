"""A task's name means one function, and the same one in every process."""

import functools
import importlib
import sys
import textwrap

import pytest

from looper import ConfigError, Scheduler, TaskWorker, every, offload, task, task_status
from looper.control import control_of
from looper.tasks import registry
from looper.tasks.schema import tasks
from tests.support import eventually


@pytest.fixture(autouse=True)
def forget_this_tests_tasks():
    before = dict(registry.registered)
    yield
    registry.registered.clear()
    registry.registered.update(before)


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/app.db"


def bare(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def with_own_signature(function):
    def wrapper(number):
        return function(number)

    return wrapper


def by_default_value(function):
    def wrapper(number, call=function):
        return call(number)

    return wrapper


class AsClass:
    def __init__(self, function):
        self.function = function

    def __call__(self, number):
        return self.function(number)


@pytest.mark.parametrize(
    "decorate",
    [
        bare,
        with_own_signature,
        by_default_value,
        lambda function: bare(bare(function)),
        lambda function: bare(functools.cache(function)),
        lambda function: bare(functools.partial(function)),
        lambda function: bare(AsClass(function)),
    ],
)
def test_a_second_task_under_a_decorator_without_wraps_is_refused(url, decorate):
    calls = []

    @task
    @decorate
    def send_invoice(number):
        calls.append(("invoice", number))

    with pytest.raises(ConfigError, match=r"send_invoice.*delete_account.*functools\.wraps"):

        @task
        @decorate
        def delete_account(number):
            calls.append(("deleted", number))

    offload(url, send_invoice, args=[7])
    TaskWorker(url).drain()
    assert calls == [("invoice", 7)]


def test_a_wrapped_task_is_not_taken_for_one_in_another_process(url, spawn, tmp_path):
    (tmp_path / "tools.py").write_text(
        "def logged(function):\n"
        "    def wrapper(*args, **kwargs): return function(*args, **kwargs)\n"
        "    return wrapper\n"
    )
    head = "from looper import *\nfrom tools import logged\n@task\n@logged\n"
    spawn(f"{head}def send_invoice(): ...\noffload({url!r}, send_invoice)").ends()
    worker = spawn(f"{head}def delete_account(): print('deleted')\nTaskWorker({url!r}).drain()")
    assert "deleted" not in worker.ends()


def test_a_function_whose_name_has_gone_to_a_different_one_is_not_offloaded(url):
    def make(action):
        @task
        def act():
            print(action)

        return act

    @task
    def twice(): ...

    first = twice

    @task
    def twice():
        print("another body")

    invoice, delete = make("invoice"), make("delete")
    for replaced in (invoice, first):
        with pytest.raises(ConfigError, match="a different function has since taken"):
            offload(url, replaced)
    assert offload(url, delete) == 1


def test_a_factory_or_a_reload_may_define_a_task_again(url, tmp_path, monkeypatch):
    def create_app():
        app = object()

        def helper():
            return app

        @task
        def work(again=False):
            return work() if again else helper()

        return work

    monkeypatch.syspath_prepend(tmp_path)
    source = tmp_path / "reloaded.py"
    source.write_text("from looper import task\n@task\ndef work(): ...")
    module = importlib.import_module("reloaded")
    stale = module.work
    source.write_text("from looper import task\n\n\n@task\ndef work(): return 'edited'")
    importlib.reload(module)
    del sys.modules["reloaded"]
    for function in (create_app(), create_app(), stale, module.work):
        offload(url, function)
    assert TaskWorker(url).drain().delivered == 4


JOBS = """
    import os, sys
    from looper import TaskWorker, offload, task

    @task
    def add(): ...

    class Tasks(TaskWorker):
        db = os.environ["DB"]

    if __name__ == "__main__":
        print(Tasks().drain()) if sys.argv[1:] else offload(Tasks.db, add)
"""


@pytest.fixture
def python(spawn, tmp_path, url):
    """Run Python in a folder of a project that has the module `shop.jobs`."""
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").touch()
    (tmp_path / "shop/jobs.py").write_text(textwrap.dedent(JOBS))

    def run(*words, folder="."):
        return spawn([sys.executable, *words], cwd=tmp_path / folder, env={"DB": url}).ends()

    return run


def test_a_task_has_one_name_however_its_file_is_run(python, url):
    python("shop/jobs.py")
    python("-m", "shop.jobs")
    python("-m", "cProfile", "-o", "profile", "shop/jobs.py")
    python("jobs.py", folder="shop")
    python("-m", "jobs", folder="shop")
    assert [task_status(url, n).name for n in range(1, 6)] == ["shop.jobs.add"] * 5
    assert "delivered=5" in python("-c", "from shop.jobs import Tasks; print(Tasks().drain())")


def test_a_worker_inside_the_package_answers_to_both_names(python):
    python("shop/jobs.py")
    python("-c", "from jobs import *; offload(Tasks.db, add)", folder="shop")
    assert "delivered=2" in python("shop/jobs.py", "work")
    python("shop/jobs.py")
    drain = "from jobs import Tasks; print(Tasks().drain())"
    assert "delivered=1" in python("-c", drain, folder="shop")


def test_a_script_may_import_its_own_file(python, tmp_path):
    with open(tmp_path / "shop/jobs.py", "a") as file:
        print("import jobs", file=file)
    python("shop/jobs.py")
    assert "delivered=1" in python("shop/jobs.py", "work")


def test_due_tasks_that_a_worker_does_not_know_are_counted_and_logged_by_name(
    empty, logs, monkeypatch
):
    @task
    def add(): ...

    class Jobs(Scheduler):
        @every(0.05)
        def tick(self): ...

    with Jobs(empty.url).background():
        eventually(lambda: task_status(empty.url, 1))

    def store(name, later=False):
        number = offload(empty.url, add, delay=3600)
        when = {} if later else {"scheduled_at": tasks.c.created_at}
        empty.execute(tasks.update().where(tasks.c.id == number).values(name=name, **when))

    store("jobs.add")
    store("jobs.add")
    store("jobs.next_week", later=True)
    monkeypatch.setattr("looper.tasks.worker._RECOUNT_SECONDS", 0, raising=False)
    with TaskWorker(empty.url, tasks=[add], sleep=0.05).background() as worker:
        details = control_of(worker).details
        eventually(lambda: details()["unknown_tasks"] == {"jobs.add": 2})
        store("mail.send")
        eventually(lambda: details()["unknown_tasks"] == {"jobs.add": 2, "mail.send": 1})
    renamed, absent = logs("tasks.unknown")
    assert "count=2" in renamed and "@task(name='jobs.add')" in renamed
    assert "mail.send" in absent and "import its module" in absent


def test_the_status_command_lists_unknown_tasks(python, spawn, url):
    @task(name="mail.send")
    def send(): ...

    offload(url, send)
    worker = spawn([sys.executable, "-m", "looper", "run", "shop.jobs:Tasks"], env={"DB": url})
    worker.says("tasks.unknown")
    status = ("-m", "looper", "status", "shop.jobs:Tasks")
    eventually(lambda: "1 due task(s) named mail.send" in python(*status))
