import subprocess
import textwrap

import pytest

from tests.support import ROOT

RELEASE = "2bca4cf"  # the commit of version 0.1


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A folder that holds the package as it was released."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "archive", RELEASE, "looper"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


@pytest.fixture
def spawn_old(spawn, release):
    """`spawn`, for a script that imports the released package."""

    def start(script, *args):
        check = f"import looper\nassert looper.__file__.startswith({str(release)!r})\n"
        return spawn(check + textwrap.dedent(script), *args, env={"PYTHONPATH": str(release)})

    return start
