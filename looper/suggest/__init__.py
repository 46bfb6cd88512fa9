"""Draft an `Outbox` for a table, from its columns and a sample of its rows. It only reads."""
