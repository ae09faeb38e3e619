"""Runs with the caller's rights."""
