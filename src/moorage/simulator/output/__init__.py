"""Decision logs, summaries and reports."""
