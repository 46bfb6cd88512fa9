"""The worker: batching, slots and wake-ups. No SQL."""
