"""Tasks in a Django project."""

import pytest


@pytest.mark.only("sqlite")
def test_a_worker_finds_each_apps_tasks(script, settings, tmp_path):
    (tmp_path / "lab/tasks.py").write_text("from looper import task\n@task\ndef greet(): ...")
    (tmp_path / "vendor").mkdir()
    (tmp_path / "vendor/__init__.py").touch()
    (tmp_path / "vendor/tasks.py").write_text("import a_queue_that_is_not_installed")
    settings(INSTALLED_APPS=["vendor", "django.contrib.humanize", "lab"])
    script("from lab.tasks import greet; offload(database(), greet)").ends()
    output = script("assert TaskWorker(database()).drain().delivered == 1").ends()
    assert output.count("tasks.unimported") == 1 and "vendor.tasks" in output


def test_tasks_are_offloaded_only_on_commit(script, settings, tmp_path):
    settings(USE_TZ=False)  # which must not shift the times in Looper's own table
    (tmp_path / "lab/tasks.py").write_text(
        "from lab.models import Owner\n"
        "from looper import task\n"
        "@task\n"
        "def greet(name): Owner.objects.create(name=name)\n"
    )
    script("""
        from lab.tasks import greet

        ids = []
        for name in ("rolled back", "committed"):
            with transaction.atomic():
                transaction.on_commit(lambda: ids.append(offload(database(), greet, args=[name])))
                transaction.set_rollback(name == "rolled back")
        assert TaskWorker(database()).drain().delivered == 1
        assert Owner.objects.get().name == "committed"
        age = datetime.datetime.now(datetime.UTC) - task_status(database(), ids[0]).finished_at
        assert abs(age) < HOUR / 60, age
    """).ends()


GREET = """
    @task
    def greet(name):
        Owner.objects.create(name=f"greeted {name}")
"""


def test_an_offload_inside_atomic_is_part_of_that_transaction(script):
    script(
        GREET
        + """
    for name in ("rolled back", "committed", "rolled back too"):
        with transaction.atomic():
            Owner.objects.create(name=name)
            first = offload(database(), greet, args=[name], key=name, delay=-1)
            assert offload(database(), greet, args=[name], key=name) == first
            transaction.set_rollback(name != "committed")
    connection.close()
    assert TaskWorker(database()).drain().delivered == 1
    assert {owner.name for owner in Owner.objects.all()} == {"committed", "greeted committed"}
    """
    ).ends()


def test_via_at_is_refused_since_no_url_leads_to_the_database(script):
    script(
        GREET
        + """
    assert "needs a database URL" in refusal(lambda: offload(database(), greet, args=[1], via="at"))
    """,
        PATH="",  # so that no job is queued if it is not
    ).ends()
