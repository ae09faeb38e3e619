"""The records of a partition: jobs, tasks, nodes, queues and plans. No scheduling policy is here."""
