"""Capacity planning: how many nodes a workload needs, and which guarantees suit its teams."""
