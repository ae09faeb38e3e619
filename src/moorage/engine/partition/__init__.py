"""All the state of a partition, and the transitions of its tasks and jobs."""
