"""Connections, transactions, and what differs between the databases.

`sqlalchemy.orm` is imported only where it is used, here and in the packages above. It would add a
third to the time that a process takes to start, and to end.
"""
