import sys

collect_ignore = ["test_flask.py", "test_fastapi.py"] if sys.platform == "win32" else []
