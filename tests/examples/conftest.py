import sys

import pytest

NEED_POSIX = ["test_docs.py", "test_fastapi.py", "test_flask.py", "test_flow.py", "test_scripts.py"]
collect_ignore = NEED_POSIX if sys.platform == "win32" else []


@pytest.fixture(autouse=True)
def far_from_utc(monkeypatch):
    """At UTC, an example that shows no zone for its times would start all the same."""
    monkeypatch.setenv("TZ", "America/New_York")
