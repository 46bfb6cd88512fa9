"""SQLite. One write lock stands in for row locks, and Python functions for those it lacks."""
