"""From the engine to the cluster."""
