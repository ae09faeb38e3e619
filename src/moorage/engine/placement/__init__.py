"""Which node a task gets."""
