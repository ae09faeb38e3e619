"""The values that all other packages share: quantities, events, decisions and reasons."""
