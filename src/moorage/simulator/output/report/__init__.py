"""One self-contained page of plots about a run, or about two side by side."""
