"""Leader election and failover."""
