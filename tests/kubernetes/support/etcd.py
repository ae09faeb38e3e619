"""Putting a cluster back as it was, straight in etcd.

Through the API, finalizers and the deletion of a namespace would take seconds for each test.
"""

import base64
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import urllib3

# What the control plane keeps for itself, and may still be writing when the snapshot is taken.
SYSTEM_KEYS = re.compile(
    rb"/registry/(apiregistration|clusterroles/(system:|admin$|edit$|view$)|endpointslices|flowschemas/(?!moorage)|masterleases"
    rb"|prioritylevel|ranges|servicecidrs|services/endpoints|services/specs/default/kubernetes$|ipaddresses/127.96.0.1$"
    rb"|(leases|secrets|serviceaccounts)/kube-|configmaps/(kube-|default/kube-root))"
)
EVENTS = b"/registry/events/"
# Controllers make these for an owner, so each kind is deleted after the kinds that may own it.
DEPENDENT_KINDS = [b"jobs", b"replicasets", b"pods", b"persistentvolumeclaims", b"resourceclaims"]
MAX_PASSES = 20
CONNECTIONS = 8


def encode(key):
    return base64.b64encode(key).decode()


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


class Snapshot:
    def __init__(self, url):
        self.url = url
        self._pool = urllib3.PoolManager(maxsize=CONNECTIONS)
        self.saved = {key: entry for key, entry in self._read().items() if not SYSTEM_KEYS.match(key)}

    def restore(self):
        # A controller may make a pod for an owner that has just gone, so look again until nothing is left.
        for passes in range(MAX_PASSES):
            present = self._read(keys_only=True)
            for key, entry in self.saved.items():
                if present.get(key, {}).get("mod_revision") != entry["mod_revision"]:
                    reply = self._call("put", key=entry["key"], value=entry["value"])
                    entry["mod_revision"] = reply["header"]["revision"]
            additions = [key for key in present if not (key in self.saved or SYSTEM_KEYS.match(key))]
            if not additions:
                return
            self._delete(additions)
            time.sleep(passes * 0.05)  # The controllers' caches need time to see the deletions.
        raise RuntimeError(f"after {MAX_PASSES} passes, objects are still being made: {additions[:5]}")

    def backdate(self, pod, seconds):
        """Make a pod older, which the API does not allow. Its creation time comes first in its protobuf."""
        metadata = pod["metadata"]
        key = encode(f"/registry/pods/{metadata['namespace']}/{metadata['name']}".encode())
        created = int(datetime.fromisoformat(metadata["creationTimestamp"]).timestamp())
        stored = base64.b64decode(self._call("range", key=key)["kvs"][0]["value"])
        self._call("put", key=key, value=encode(stored.replace(varint(created), varint(created - seconds), 1)))

    def compact(self):
        """Forget history, so that a watch from an old version gets 410 once the API server has restarted."""
        self._call("compaction", revision=self._call("range", key=encode(b"/"))["header"]["revision"])

    def _delete(self, keys):
        """One key for each request, so that each deletion has a revision of its own.

        The deletions of a range share one revision. A watch that the API server drops among them resumes after that
        revision and never sees the rest, so a controller would go on making claims for pods that are gone.
        """
        self._call("deleterange", key=encode(EVENTS), range_end=encode(EVENTS + b"\xff"))  # Nothing watches Events.
        by_kind = {kind: [] for kind in [None, *DEPENDENT_KINDS]}
        for key in keys:
            if not key.startswith(EVENTS):
                by_kind.get(key.split(b"/")[2], by_kind[None]).append(key)
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            for batch in by_kind.values():
                list(pool.map(lambda key: self._call("deleterange", key=encode(key)), batch))

    def _read(self, **options):
        reply = self._call("range", key=encode(b"/registry/"), range_end=encode(b"/registry0"), **options)
        return {base64.b64decode(entry["key"]): entry for entry in reply["kvs"]}

    def _call(self, operation, **request):
        response = self._pool.request("POST", f"{self.url}/v3/kv/{operation}", json=request, timeout=60)
        assert response.status == 200, response.data
        return response.json()
