"""Authentication, responses and settings, for every route."""
