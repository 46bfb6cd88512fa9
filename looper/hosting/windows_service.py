"""Installed services run `python -m looper.hosting.windows_service NAME`, so this name stays."""

import sys

if __name__ == "__main__" and sys.platform == "win32":
    from looper.hosting.windows.service import main

    main(sys.argv.pop())
