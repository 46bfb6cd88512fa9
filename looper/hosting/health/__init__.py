"""How a hosted looper stands: its report, /healthz and /metrics."""
