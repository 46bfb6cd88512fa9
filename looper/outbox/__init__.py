"""The application's table, the ledger beside it, and all the SQL.

`sqlalchemy.orm` is imported only where it is used. It would add a third to the time that a process
takes to start, and to end.
"""
