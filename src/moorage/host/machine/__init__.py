"""This machine and what runs on it, as the server sees them."""
