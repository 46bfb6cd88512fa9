from looper import TaskWorker
from looper.django import DaemonCommand, database


class Command(DaemonCommand, TaskWorker):
    help = "Run offloaded tasks."
    db = database()
