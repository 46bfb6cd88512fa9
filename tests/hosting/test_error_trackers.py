"""Failures reach `logging`, whatever the application has done with it."""

import json
import sys

import pytest

from tests.hosting.conftest import TICKER

FAILS = """
def tick(self):
    secret = "hunter" + "2"
    self.stop()
    raise ValueError("no route")

Ticker.tick = tick
if __name__ == "__main__":
    Ticker().run()
"""
SENTRY = """
import json, sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration

class ToFile(sentry_sdk.transport.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            note(json.dumps(event))

sentry_sdk.init(
    "http://key@127.0.0.1/1",
    transport=ToFile,
    integrations=[LoggingIntegration(event_level=40)],
    auto_enabling_integrations=False,
)
"""
# What Alembic's env.py does, with the relevant part of its alembic.ini.
MIGRATES = """
import configparser, logging.config

def on_start(self):
    ini = configparser.RawConfigParser()
    ini.read_dict({
        "loggers": {"keys": "root"},
        "handlers": {"keys": "console"},
        "formatters": {"keys": ""},
        "logger_root": {"level": "WARNING", "handlers": "console"},
        "handler_console": {"class": "StreamHandler", "args": "(sys.stderr,)"},
    })
    logging.config.fileConfig(ini)

Ticker.on_start = on_start
"""
WAYS = {
    "script": [sys.executable, "app.py"],
    "text": [sys.executable, "-m", "looper", "run", "app:Ticker"],
    "json": [sys.executable, "-m", "looper", "run", "app:Ticker", "--log-format", "json"],
}


@pytest.mark.parametrize("way", WAYS)
def test_sentry_gets_the_exception_and_no_local_variables(project, way):
    output = project.write("app.py", TICKER, SENTRY, FAILS)(command=WAYS[way])
    [event] = [json.loads(line) for line in project.events() if line.startswith("{")]
    [exception] = event["exception"]["values"]
    assert (exception["type"], exception["value"]) == ("ValueError", "no route")
    assert exception["stacktrace"]["frames"][-1]["function"] == "tick"
    assert "hunter2" not in json.dumps(event)
    assert output.count("loop.failed") == 1


@pytest.mark.parametrize("way", WAYS)
def test_a_migration_at_the_start_does_not_hide_failures(project, way):
    own = "import logging; logging.basicConfig(); logging.getLogger('looper').setLevel('INFO')"
    output = project.write("app.py", TICKER, own, MIGRATES, FAILS)(command=WAYS[way])
    assert output.count("loop.failed") == 1 and "ValueError: no route" in output
    if way == "json":
        assert "loop.failed" in [json.loads(line)["event"] for line in output.splitlines()]


def test_a_root_file_handler_gets_failures_beside_a_json_log(project):
    own = "import logging; logging.basicConfig(filename='own.log')"
    output = project.write("app.py", TICKER, own, FAILS)(command=WAYS["json"])
    assert "loop.failed" in [json.loads(line)["event"] for line in output.splitlines()]
    assert "loop.failed" in project.read("own.log")
    assert "ValueError: no route" in project.read("own.log")
