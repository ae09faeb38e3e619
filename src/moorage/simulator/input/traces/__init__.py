"""Readers for the job logs and node lists that people already have."""
