"""What runs handlers: threads, or tasks on one event loop."""
