"""Claims that wait for their first consumer, with the real volume controller and a test that plays the provisioner."""

from tests.kubernetes.support.builders import node, pod
from tests.kubernetes.support.helpers import bound, event, waits
from tests.kubernetes.support.lab import eventually
from tests.kubernetes.support.storage import (
    DRIVER,
    HOSTNAME,
    SELECTED_NODE,
    ZONE,
    attachment,
    claim,
    csi_node,
    mounts,
    storage_class,
    volume,
)

CLAIMS, VOLUMES = "persistentvolumeclaims", "persistentvolumes"
LOCAL = storage_class("local", "kubernetes.io/no-provisioner")
BINPACKING = """
partitions:
  - name: default
    nodesortpolicy: {type: binpacking}
    placementrules: [{name: tag, value: namespace, create: true}]
    queues: [{name: root, submitacl: "*"}]
"""


def selected_node(api, name):
    return eventually(lambda: api.get(CLAIMS, name)["metadata"].get("annotations", {}).get(SELECTED_NODE))


def provision(api, name, **options):
    reference = {"namespace": "default", "name": name, "uid": api.get(CLAIMS, name)["metadata"]["uid"]}
    api.create(VOLUMES, volume(f"for-{name}", "made", claimRef=reference, **options))


def test_each_claim_gets_a_local_volume_of_its_own(lab, api):
    lab.configure(BINPACKING)
    api.create("storageclasses", LOCAL)
    for name in ("n1", "n2", "n3"):
        api.create("nodes", node(name, cpu=16))
    for name, host, size in [("large", "n1", 8), ("small", "n2", 1), ("snug", "n2", 2), ("spare", "n2", 8)]:
        api.create(VOLUMES, volume(name, "local", size, only=(HOSTNAME, host)))
    lab.start_scheduler()
    for number in range(4):
        api.create(CLAIMS, claim(f"c{number}", "local", 2))
        api.create("pods", pod(f"p{number}", volumes=mounts(f"c{number}")))

    eventually(lambda: sorted(api.placements().values()) == ["n1", "n2", "n2"])
    (last,) = {f"p{number}" for number in range(4)} - set(api.placements())
    waits(api, last, saying="no free persistent volume")
    api.create(VOLUMES, volume("late", "local", 2, only=(HOSTNAME, "n3")))
    assert eventually(lambda: api.node_of(last)) == "n3"
    hosts = {"large": "n1", "snug": "n2", "spare": "n2", "late": "n3"}
    for number in range(4):
        assert hosts[api.get(CLAIMS, f"c{number}")["spec"]["volumeName"]] == api.node_of(f"p{number}")


def test_pods_that_share_an_unbound_claim_follow_its_one_volume(lab, api):
    api.create("storageclasses", LOCAL)
    for name in ("n1", "n2"):
        api.create("nodes", node(name))
        api.create(VOLUMES, volume(f"on-{name}", "local", only=(HOSTNAME, name)))
    api.create(CLAIMS, claim("data", "local"))
    for name in ("reader", "writer"):
        api.create("pods", pod(name, volumes=mounts("data")))
    lab.start_scheduler()

    (host,) = set(bound(api, "reader", "writer"))
    assert [each["metadata"]["name"] for each in api.list(VOLUMES) if "claimRef" in each["spec"]] == [f"on-{host}"]


def test_a_pod_is_bound_only_after_its_volume_is_made(scheduler, api):
    zones = [{"matchLabelExpressions": [{"key": ZONE, "values": ["b"]}]}]
    api.create("storageclasses", storage_class("made", allowedTopologies=zones))
    for zone in "abc":
        api.create("nodes", node(f"in-{zone}", labels={ZONE: zone}))
    api.create("pods", pod("writer", volumes=mounts("data")))
    waits(api, "writer", saying="persistent volume claim default/data does not exist")

    api.create(CLAIMS, claim("data", "made"))
    assert selected_node(api, "data") == "in-b"
    api.create("pods", pod("other"))
    eventually(lambda: api.node_of("other"))
    assert api.node_of("writer") is None

    # This is how a provisioner says that it has failed.
    api.patch(CLAIMS, "data", {"metadata": {"annotations": {SELECTED_NODE: None}}})
    event(api, "writer", "PodBindFailure", "claim default/data got no volume for node in-b")
    assert selected_node(api, "data") == "in-b"
    provision(api, "data", only=(ZONE, "b"))
    assert eventually(lambda: api.node_of("writer")) == "in-b"


def test_waiting_for_a_volume_times_out_and_survives_a_restart(lab, api):
    lab.configure(settings={"service.volumeBindTimeout": "1s"})
    api.create("storageclasses", storage_class("made"))
    api.create("nodes", node("n1"))
    template = {"volumeClaimTemplate": {"spec": claim("", "made")["spec"]}}
    api.create("pods", pod("job", volumes=[{"name": "scratch", "ephemeral": template}]))
    first = lab.start_scheduler()
    event(api, "job", "PodBindFailure", "after 1 s, these claims are not bound: default/job-scratch")
    first.stop()

    api.create("nodes", node("n0", cpu=64))
    lab.start_scheduler()
    provision(api, "job-scratch", only=(HOSTNAME, "n1"))
    assert eventually(lambda: api.node_of("job")) == "n1"


def test_attach_limits_and_sole_use_follow_what_comes_and_goes(lab, api, kubelet):
    api.create("nodes", node("n1", cpu=16))
    api.create("csinodes", csi_node("n1", {DRIVER: 3}))
    for name, mode in [("shared", "Many"), ("sole", "OncePod"), ("third", "Once"), ("stale", "Once")]:
        api.create(VOLUMES, volume(name, modes=[f"ReadWrite{mode}"]))
        api.create(CLAIMS, claim(name, modes=[f"ReadWrite{mode}"], volumeName=name))
    api.create("volumeattachments", attachment("stale", "n1"))
    api.create("pods", pod("foreign", volumes=mounts("shared", "sole"), nodeName="n1", schedulerName="other"))
    lab.start_scheduler()
    for name in ("shared", "sole", "third"):
        api.create("pods", pod(name, volumes=mounts(name)))

    eventually(lambda: api.node_of("shared"))
    waits(api, "sole", saying="volume default/sole in use")
    waits(api, "third", saying=f"attach limit of {DRIVER}")
    api.delete("volumeattachments", "stale-on-n1")
    eventually(lambda: api.node_of("third"))
    assert api.node_of("sole") is None
    kubelet.finish("foreign")
    eventually(lambda: api.node_of("sole"))
