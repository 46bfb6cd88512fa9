"""Many schedules in one process. Only `shared` imports SQLAlchemy."""
