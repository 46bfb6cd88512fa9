"""Hand a slow import to a worker.

python offload_import.py parts.csv    # as a web request would: returns at once
python offload_import.py 1            # how task 1 stands
looper run offload_import:Tasks       # the worker
"""

import csv
import os
import sys
from pathlib import Path

from looper import TaskWorker, offload, task, task_status

DB = os.environ.get("DATABASE_URL", "sqlite:///app.db")


@task(max_attempts=5)
def import_parts(path):
    with open(path, newline="") as file:
        print(f"imported {sum(1 for _ in csv.DictReader(file))} parts")


class Tasks(TaskWorker):
    db = DB
    concurrency = 4


if __name__ == "__main__":
    if sys.argv[1].isdigit():
        print(task_status(DB, int(sys.argv[1])))
    else:
        path = str(Path(sys.argv[1]).resolve())
        print("task", offload(DB, import_parts, args=(path,), key=path))
