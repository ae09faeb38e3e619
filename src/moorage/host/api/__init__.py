"""The values and messages that clients and the server share."""
