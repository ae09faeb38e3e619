"""Users' text, made safe to print."""


def plain(text: str) -> str:
    """Users' text with its control characters spelled out, so that it cannot drive the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
