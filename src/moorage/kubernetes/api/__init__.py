"""Talking to the API server, and reading its objects."""
