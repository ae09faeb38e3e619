"""Planning a gang or a task with alternatives, and committing a plan."""
