"""Reading workloads and traces."""
