"""What this process holds: its leases, its attempts, and the outcomes it has yet to record."""
