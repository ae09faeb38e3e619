"""The client of either back end: this machine's server, or a Kubernetes cluster."""

import os

from moorage.host.client import client
from moorage.host.client.command import Word
from moorage.model.errors import MoorageError

CONTEXT_VARIABLE = "MOORAGE_CONTEXT"


class Client(client.Client):
    """Submits and controls jobs: on the cluster of a kubeconfig `context`, or else on this machine.

    Without `context` and `state_dir`, `$MOORAGE_CONTEXT` names the context. A kubeconfig alone never chooses one.
    """

    def __init__(self, state_dir: Word | None = None, *, context: str | None = None, start_server: bool = True) -> None:
        if state_dir and context:
            raise MoorageError("give a state directory on this machine or a cluster's context, not both")
        backend = None
        if context := context or (None if state_dir else os.environ.get(CONTEXT_VARIABLE)):
            from moorage.cluster.backend import ClusterBackend

            backend = ClusterBackend(context)
        super().__init__(state_dir, start_server=start_server, backend=backend)
