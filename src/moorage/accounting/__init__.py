"""The durable history of jobs, runs and evictions, the same for every driver. `history.History` is the interface."""
