"""Groups and limits on a model."""


def test_a_model_is_delivered_in_order_by_group_on_a_ledger_from_migrations(script):
    script("""
        from django.apps import apps
        from django.db.migrations import Migration
        from django.db.migrations.state import ProjectState

        times = {"scheduled_at": "run_at", "delivered_at": "ran_at"}
        migration = Migration("0002", "lab")
        migration.operations = [CreateLedger("Job", **times, flow=flow) for flow in (False, True)]
        with connection.schema_editor() as editor:
            migration.apply(ProjectState.from_apps(apps), editor)
        assert "looper_flow" in connection.introspection.table_names()

        first, second = Owner.objects.create(), Owner.objects.create()
        for name, owner in zip("abcde", [first, first, first, second, None]):
            Job.objects.create(name=name, owner=owner)
        seen = []

        def send(jobs):
            seen.append("".join(job.name for job in jobs))
            if jobs[0].name == "a":
                current_claim(jobs[1]).fail("bounced")

        jobs = outbox(Job, **times, group_by="owner", in_order=True, limit=Limit(running=5))
        Worker(database(), jobs, deliver_batch=send, batch_size=2).drain()
        assert sorted(seen) == ["ab", "d", "e"], seen
    """).ends()
