"""Who may evict whom, and the cheapest way to do it."""
