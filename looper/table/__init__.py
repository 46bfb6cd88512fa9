"""The user's table: what they declared of it, and what the database shows."""
