"""The index of waiting work, in scheduling order."""
