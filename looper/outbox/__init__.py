"""The application's table, the ledger beside it, and all the SQL."""
