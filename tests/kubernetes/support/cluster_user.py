"""An ordinary user of the lab, for the client's Kubernetes back end."""

import os

from tests.kubernetes.support.lab import eventually


def user_environment(lab, name="user1"):
    """The kubeconfig's context is `lab`, and its user has the role `edit`."""
    client = lab.user(name)
    eventually(lambda: client.get("podtemplates", "moorage") or True)  # The chart's rule takes a moment to aggregate.
    kubeconfig = lab.write_kubeconfig(name, {"token": lab.api.token, "as": name})
    return {"PATH": os.environ["PATH"], "KUBECONFIG": str(kubeconfig)}
