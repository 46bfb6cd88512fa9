"""Run loopers as processes: settings, logs, health, and the daemon's verbs."""
