"""Device classes, slices and claims as the API server takes them, and what has become of them."""

from collections import Counter

from tests.kubernetes.support.builders import node, pod

GPUS, NICS = "gpu.nvidia.com", "dra.net"
PCIE_ROOT = "resource.kubernetes.io/pcieRoot"
FINALIZER = "resource.kubernetes.io/delete-protection"


def cel(*expressions):
    return [{"cel": {"expression": expression}} for expression in expressions]


def add_classes(api, **spec):
    for driver in GPUS, NICS:
        selectors = cel(f'device.driver == "{driver}"')
        api.create("deviceclasses", {"metadata": {"name": driver}, "spec": {"selectors": selectors, **spec}})


def gpu(number, root=0, model="H100", memory="80Gi"):
    """As NVIDIA's driver lists one: with a PCIe root, and no NUMA node."""
    attributes = {"productName": {"string": model}, "index": {"int": number}, PCIE_ROOT: {"string": f"pci0000:{root}"}}
    return {"name": f"gpu-{number}", "attributes": attributes, "capacity": {"memory": {"value": memory}}}


def nic(number, numa):
    attributes = {"numaNode": {"int": numa}, PCIE_ROOT: {"string": f"pci0000:{number}"}}
    return {"name": f"nic-{number}", "attributes": attributes}


def resource_slice(place, devices, driver=GPUS, part=0, parts=1, generation=1):
    """A place of None means all nodes."""
    pool = {"name": place or "fabric", "generation": generation, "resourceSliceCount": parts}
    reach = {"nodeName": place} if place else {"allNodes": True}
    spec = {"driver": driver, "pool": pool, "devices": devices, **reach}
    return {"metadata": {"name": f"{pool['name']}-{driver}-{generation}-{part}"}, "spec": spec}


def add_gpu_node(api, name, gpus, cpu=32, **kind):
    api.create("nodes", node(name, cpu))
    api.create("resourceslices", resource_slice(name, [gpu(number, **kind) for number in range(gpus)]))


def server_slices(name):
    """Eight GPUs and four NICs. GPUs alternate between the NUMA nodes, so the first four are the wrong choice."""
    return [
        resource_slice(name, [gpu(number, number % 4) for number in range(8)]),
        resource_slice(name, [nic(number, number % 2) for number in range(4)], NICS),
    ]


def exact(count=1, *expressions, device_class=GPUS, **fields):
    amount = {"allocationMode": "All"} if count == "All" else {"count": count}
    return {"deviceClassName": device_class, "selectors": cel(*expressions), **amount, **fields}


def wants(constraints=(), config=(), **requests):
    """A claim's spec. Each request is an `exact`, or a list of pairs of a name and an `exact` to choose from."""
    listed = [
        {"name": name, "exactly": asked}
        if isinstance(asked, dict)
        else {"name": name, "firstAvailable": [{"name": key, **choice} for key, choice in asked]}
        for name, asked in requests.items()
    ]
    return {"devices": {"requests": listed, "constraints": list(constraints), "config": list(config)}}


def add_template(api, name, spec):
    api.create("resourceclaimtemplates", {"metadata": {"name": name}, "spec": {"spec": spec}})


def add_claim(api, name, spec, namespace="default"):
    return api.create("resourceclaims", {"metadata": {"name": name, "namespace": namespace}, "spec": spec})


def using(template=None, claim=None):
    """The part of a pod's spec that claims devices."""
    source = {"resourceClaimTemplateName": template} if template else {"resourceClaimName": claim}
    return {"resourceClaims": [{"name": "devices", **source}]}


def add_claimant(api, name, spec, **options):
    """A pod with a claim of its own name."""
    add_claim(api, name, spec, options.get("namespace", "default"))
    return api.create("pods", pod(name, **using(claim=name), **options))


def allocate(api, claim, place, *devices):
    """As another scheduler would."""
    results = [{"request": "gpu", "driver": GPUS, "pool": place, "device": device} for device in devices]
    here = {"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [place]}]}]}
    status = {"allocation": {"devices": {"results": results}, "nodeSelector": here}}
    api.patch("resourceclaims", f"{claim}/status", {"status": status})


def results_of(claim):
    return claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", [])


def claim_of(api, name):
    """The first claim of a pod."""
    found = api.get("pods", name)
    entries = found["status"].get("resourceClaimStatuses") or found["spec"]["resourceClaims"]
    return api.get("resourceclaims", entries[0]["resourceClaimName"])


def devices_of(api, name):
    return sorted(result["device"] for result in results_of(claim_of(api, name)))


def audit(api):
    """No device is given twice, and each bound pod's claims are protected, reserved for it and on its node."""
    pods = api.list("pods", fieldSelector="spec.nodeName!=")
    claims = {claim["metadata"]["name"]: claim for claim in api.list("resourceclaims")}
    given = Counter((one["driver"], one["pool"], one["device"]) for each in claims.values() for one in results_of(each))
    assert max(given.values(), default=1) == 1, given.most_common(3)
    for found in pods:
        entries = found["status"].get("resourceClaimStatuses", []) + found["spec"].get("resourceClaims", [])
        for claim in (claims[entry["resourceClaimName"]] for entry in entries if "resourceClaimName" in entry):
            assert FINALIZER in claim["metadata"]["finalizers"]
            assert found["metadata"]["uid"] in [consumer["uid"] for consumer in claim["status"]["reservedFor"]]
            assert {result["pool"] for result in results_of(claim)} == {found["spec"]["nodeName"]}
