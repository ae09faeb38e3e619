"""The server. It runs as root on a shared machine, and as its user otherwise."""
