"""The examples, run as their docstrings say."""

import shutil
import sys

import pytest

from tests.support import ROOT, eventually


def test_the_offload_example(spawn, tmp_path):
    script = [sys.executable, shutil.copy(ROOT / "examples/offload_import.py", tmp_path)]
    env = {"DATABASE_URL": "sqlite:///app.db", "LOOPER_STATE_DIR": str(tmp_path / "state")}
    (tmp_path / "parts.csv").write_text("number,name\n1,bolt\n2,nut\n")
    for _ in range(2):
        assert "task 1" in spawn(script, "parts.csv", env=env).ends()
    assert "state='due'" in spawn(script, 1, env=env).ends()
    looper = [sys.executable, "-m", "looper"]
    assert "due" in spawn(looper, "table", "status", "offload_import:Tasks", env=env).ends()
    worker = spawn(looper, "run", "offload_import:Tasks", env=env)
    worker.says("imported 2 parts")
    worker.terminate()
    worker.ends()
    assert "state='done'" in spawn(script, 1, env=env).ends()


@pytest.mark.parametrize("env", [{}, {"DATABASE_URL": "sqlite:///app.db"}])
def test_the_schedules_example(spawn, tmp_path, monkeypatch, env):
    monkeypatch.delenv("DATABASE_URL", raising=False)
    env = env | {"POLL_SECONDS": "0.1", "LOOPER_STATE_DIR": str(tmp_path / "state")}
    jobs = spawn([sys.executable, ROOT / "examples/schedules.py"], env=env)
    eventually(lambda: jobs.output.count("polled prices") > 2)
    jobs.terminate()
    jobs.ends()
    assert (tmp_path / "app.db").exists() == ("DATABASE_URL" in env)
