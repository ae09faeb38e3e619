"""Runs beside each task, first with the server's rights and then with the job owner's. It outlives the server."""
