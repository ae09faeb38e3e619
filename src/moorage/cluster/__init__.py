"""The client's back end for Kubernetes. A job is an ordinary Job, made with the user's own credentials."""
