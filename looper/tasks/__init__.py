"""Offloaded calls: a table of Looper's own, and a `Worker` over it."""
