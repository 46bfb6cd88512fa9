"""What a process knows of others on its host: who has died, and who supervises it."""
