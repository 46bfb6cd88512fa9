"""PostgreSQL. Behind a pooler nothing outlives a transaction, so PgBouncer works in any mode."""
