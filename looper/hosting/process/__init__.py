"""Own a process: its directory, user, streams and logs, and the loopers that run in it."""
