"""Why a job waits, and when it should start."""
