"""For random constraints, the real kube-scheduler and Moorage agree on whether each node is feasible.

kube-scheduler shows the nodes that pass its filters to an extender. Ours notes them and refuses them all, so nothing is
ever bound, and every probe meets the same cluster.
"""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from moorage.engine.constraints.inter_task import InterTaskState
from moorage.engine.constraints.node_rules import exclusion
from moorage.model.codec import event_decoder
from moorage.model.events import SetNode, Submit, Update
from tests.kubernetes.support.helpers import create_all
from tests.kubernetes.support.lab import eventually
from tests.kubernetes.support.random_cluster import NAMESPACES, RandomCluster
from tests.support import moorage

pytestmark = pytest.mark.without_webhook

FIRST_SEED, LAST_SEED = map(int, os.environ.get("MOORAGE_FEASIBILITY_SEEDS", "1-2").split("-"))
RUNNING_PODS = 40
PROBES = 250


class Extender(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.feasible[request["Pod"]["metadata"]["name"]] = set(request["NodeNames"])
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"NodeNames": []}')

    def log_message(self, *_):
        pass


def populate(api, seed):
    world = RandomCluster(seed)
    for name, labels in NAMESPACES.items():
        if labels:
            api.add_namespace(name, labels=labels)
    for resource, body in world.objects():
        api.create(resource, body)
    for number in range(RUNNING_PODS):
        metadata = api.create("pods", world.running_pod(f"running-{seed}-{number}"))["metadata"]
        if world.chance(0.15):
            api.delete("pods", metadata["name"], metadata["namespace"])
        elif world.chance(0.1):
            api.patch("pods", f"{metadata['name']}/status", {"status": {"phase": "Failed"}}, metadata["namespace"])
    probes = {name: world.probe(name) for name in (f"probe-{seed}-{number}" for number in range(PROBES))}
    create_all(api, "pods", probes.values())
    eventually(lambda: has_settled(api, probes.values()))
    return probes


def has_settled(api, pods):
    claims = {claim["metadata"]["name"]: claim for claim in api.list("persistentvolumeclaims")}
    for pod in pods:
        for volume in pod["spec"].get("volumes", ()):
            assert "ephemeral" not in volume or f"{pod['metadata']['name']}-{volume['name']}" in claims
    assert all(volume["status"]["phase"] != "Pending" for volume in api.list("persistentvolumes"))
    return all(claim["status"]["phase"] == "Bound" for claim in claims.values() if claim["spec"].get("volumeName"))


def ask_kube_scheduler(lab, *flags):
    with ThreadingHTTPServer(("127.0.0.1", 0), Extender) as server:
        server.feasible = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        extender = {"urlPrefix": address, "filterVerb": "filter", "nodeCacheCapable": True}
        process = lab.start_configured_kube_scheduler(*flags, extenders=[extender])
        untried = {"fieldSelector": "spec.nodeName="}
        process.wait_for(lambda: all("conditions" in pod["status"] for pod in lab.api.list("pods", **untried)))
        process.kill()
        server.shutdown()
    return server.feasible


def ask_moorage(lab):
    """For each probe, why each node is excluded. A probe that cannot be scheduled at all is left out."""
    snapshot = moorage("snapshot", "--kubeconfig", lab.kubeconfig)
    assert snapshot.returncode == 0, snapshot.stderr
    events = event_decoder.decode_lines(snapshot.stdout)
    nodes = {event.id: event for event in events if isinstance(event, SetNode)}
    tasks = [task for event in events if isinstance(event, Submit) for task in event.tasks]
    assert not any(isinstance(event, Update) for event in events)
    neighbours = InterTaskState()
    for node in nodes.values():
        neighbours.set_node(node)
    for task in tasks:
        if task.node:
            neighbours.add(task.constraints, nodes[task.node])

    def verdicts(constraints):
        gate = neighbours.filter_for(constraints)
        return {name: exclusion(constraints, node) or (gate and gate(node)) for name, node in nodes.items()}

    return {task.name.split(".")[0]: verdicts(task.constraints) for task in tasks if not task.node}


@pytest.mark.parametrize("seed", range(FIRST_SEED, LAST_SEED + 1))
def test_the_same_nodes_are_feasible_as_for_kube_scheduler(lab, seed):
    probes = populate(lab.api, seed)
    theirs = ask_kube_scheduler(lab)
    verdicts = ask_moorage(lab)

    for name, probe in probes.items():
        ours = {node for node, reason in verdicts.get(name, {}).items() if reason is None}
        assert ours == theirs.get(name, set()), f"{name}: {json.dumps(probe)}\n{verdicts.get(name)}"
    assert PROBES / 4 < len(theirs) < PROBES, "too few probes tell nodes apart"
