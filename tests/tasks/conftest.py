import sys

collect_ignore = ["test_at.py"] if sys.platform != "linux" else []
