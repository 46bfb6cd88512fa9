"""Daemons on POSIX: detaching, the pid lock and the control socket."""
