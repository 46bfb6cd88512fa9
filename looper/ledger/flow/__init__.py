"""What may start, across all hosts: limits, rates and holds."""
