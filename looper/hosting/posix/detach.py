"""A script that becomes a daemon, and then replaces itself with the daemon's program.

The forks happen here, in an interpreter that holds nothing of the application's.
"""

import json
import os
import sys

assert sys.platform != "win32"


def main() -> None:
    plan = json.loads(sys.argv[1])
    # Last, or an application's own daemon.py would be taken for the library.
    sys.path += plan["path"]
    import daemon  # type: ignore[import-untyped]

    umask = os.umask(0o077)
    daemon.DaemonContext(
        working_directory=".",
        umask=umask,
        detach_process=True,
        signal_map={},
        files_preserve=[plan["order"], plan["pipe"]],
        stdout=sys.stdout,
        stderr=sys.stderr,
    ).open()
    identity = json.dumps({"pid": os.getpid(), "session": os.getsid(0)})
    os.write(plan["pipe"], f"{identity}\n".encode())
    os.environ[plan["variable"]] = f"{os.getpid()} {plan['order']} {plan['pipe']}"
    os.execv(plan["command"][0], plan["command"])


if __name__ == "__main__":
    main()
