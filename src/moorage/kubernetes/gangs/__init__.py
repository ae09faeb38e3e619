"""Which pods must start together, read from each API that can say so."""
