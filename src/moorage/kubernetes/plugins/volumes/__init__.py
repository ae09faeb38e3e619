"""Persistent volumes: where they let a pod run, and binding the claims that wait for their first consumer."""
