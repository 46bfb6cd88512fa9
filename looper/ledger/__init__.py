"""The protocol: claiming, renewing and settling rows through the ledger. It has no threads."""
