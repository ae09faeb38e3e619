"""A fake that does the two things that a scheduler sees kubelets do: report phases, and confirm deletions."""

import contextlib
import json
import threading

from urllib3.exceptions import HTTPError

from tests.kubernetes.support.api import ApiError


class Kubelet:
    """Bound pods start to run, and deleted ones go at once, except those named in `lingering`."""

    def __init__(self, api):
        self.api = api
        self.lingering = set()
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def finish(self, name, phase="Succeeded", namespace="default", **status):
        self.api.patch("pods", f"{name}/status", {"status": {"phase": phase, **status}}, namespace)

    def release(self, name, namespace="default"):
        """End the grace period of a lingering pod."""
        self.lingering.discard(name)
        self.api.delete("pods", name, namespace, gracePeriodSeconds=0)

    def stop(self):
        self._stopped.set()

    def _watch(self):
        query = {"watch": "true", "resourceVersion": 0, "fieldSelector": "spec.nodeName!=", "timeoutSeconds": 20}
        while not self._stopped.wait(0.1):
            with contextlib.suppress(ApiError, HTTPError), self.api.open("GET", "/api/v1/pods", **query) as lines:
                for event in map(json.loads, lines):
                    if self._stopped.is_set():
                        return
                    if event["type"] in ("ADDED", "MODIFIED"):
                        with contextlib.suppress(ApiError):  # A newer version of the pod is on its way.
                            self._update(event["object"])

    def _update(self, pod):
        name, namespace, version = (pod["metadata"][key] for key in ("name", "namespace", "resourceVersion"))
        if "deletionTimestamp" in pod["metadata"]:
            if name not in self.lingering:
                options = {"gracePeriodSeconds": 0, "preconditions": {"resourceVersion": version}}
                self.api.call("DELETE", self.api.path("pods", name, namespace), options)
        elif pod["status"]["phase"] == "Pending":
            changes = {"metadata": {"resourceVersion": version}, "status": {"phase": "Running"}}
            self.api.patch("pods", f"{name}/status", changes, namespace)
