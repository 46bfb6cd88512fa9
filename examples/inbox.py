"""Poll a folder with the bare loop, and stop for good if the folder goes away.

python examples/inbox.py FOLDER
"""

import sys
from dataclasses import dataclass
from pathlib import Path

from looper import Looper


@dataclass
class Inbox(Looper):
    folder: Path
    fatal: Exception | None = None

    def run(self):
        self.loopme(self.fetch, sleep=1)

    def fetch(self):
        for path in sorted(self.folder.iterdir()):
            if path.suffix == ".txt":
                print(f"{path.name}: {len(path.read_text().split())} words", flush=True)
                path.rename(path.with_suffix(".done"))

    def on_error(self, error):
        # Any other error is logged, and the loop tries again after a longer sleep.
        if not self.folder.exists():
            self.fatal = error
            self.stop()


if __name__ == "__main__":
    inbox = Inbox(Path(sys.argv[1]))
    inbox.run()
    sys.exit(inbox.fatal and f"giving up: {inbox.fatal}")
