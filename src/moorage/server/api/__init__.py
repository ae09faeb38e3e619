"""`/api/v1`, and the queries behind it and the pages."""
