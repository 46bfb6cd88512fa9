"""A management command's options are checked as any looper's are."""

import pytest


@pytest.mark.only("sqlite")
def test_a_commands_misspelt_option_is_refused(script):
    code = """
        from django.core.management import call_command

        class Own(DaemonCommand):
            pid_file = "own.pid"

            def handle_daemon(self, *args, **options):
                pass

        class Mixed(DaemonCommand, Worker):
            db, table, deliver = database(), "mailings", id
            concurency = 5

        assert "write pidfile," in refusal(lambda: call_command(Own()))
        assert "write concurrency," in refusal(lambda: call_command(Mixed()))
    """
    script(code).ends()
