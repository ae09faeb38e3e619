"""The life of a gang, and the placeholders of its declared members."""
