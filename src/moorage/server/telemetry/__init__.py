"""Events, counters and usage over time."""
