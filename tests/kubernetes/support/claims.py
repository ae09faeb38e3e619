"""Device classes, slices and claims as the API server takes them, and what has become of them."""

from collections import Counter, defaultdict

from moorage.kubernetes.api.quantity import quantity_value
from tests.kubernetes.support.builders import node, pod

GPUS, NICS = "gpu.nvidia.com", "dra.net"
PCIE_ROOT = "resource.kubernetes.io/pcieRoot"
MIG = "mig.nvidia.com"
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
    attributes["type"] = {"string": "gpu"}
    return {"name": f"gpu-{number}", "attributes": attributes, "capacity": {"memory": {"value": memory}}}


def nic(number, numa):
    attributes = {"numaNode": {"int": numa}, PCIE_ROOT: {"string": f"pci0000:{number}"}}
    return {"name": f"nic-{number}", "attributes": attributes}


def add_nvidia_classes(api):
    """As NVIDIA's chart has them."""
    for name, kind, more in (GPUS, "gpu", {"extendedResourceName": "nvidia.com/gpu"}), (MIG, "mig", {}):
        selectors = cel(f'device.driver == "{GPUS}" && device.attributes["{GPUS}"].type == "{kind}"')
        api.create("deviceclasses", {"metadata": {"name": name}, "spec": {"selectors": selectors, **more}})


def counters(**amounts):
    return {name.replace("_", "-"): {"value": str(amount)} for name, amount in amounts.items()}


def mig_gpu(number):
    """The counter set and the devices of an A100 under dynamic MIG: each placement of each profile, and all of it."""

    def uses(memory, compute, places):
        return counters(memory=f"{memory}Gi", multiprocessors=14 * compute, **{f"memory_slice_{n}": 1 for n in places})

    name, devices = f"gpu-{number}-counter-set", []
    for compute, size, starts in (1, 1, range(7)), (2, 2, (0, 2, 4)), (3, 4, (0, 4)), (4, 4, (0,)), (7, 8, (0,)):
        for start in starts:
            device = gpu(number, number, "A100", f"{5 * size}Gi")
            device["attributes"]["parentUUID"] = {"string": f"GPU-{number}"}
            if compute < 7:
                device["name"] = f"gpu-{number}-mig-{compute}g{5 * size}gb-{start}"
                device["attributes"] |= {"type": {"string": "mig"}, "profile": {"string": f"{compute}g.{5 * size}gb"}}
            consumed = uses(5 * size, compute, range(start, start + size))
            devices.append(device | {"consumesCounters": [{"counterSet": name, "counters": consumed}]})
    return {"name": name, "counters": uses(40, 7, range(8))}, devices


def mig_slices(place, gpus=1, split=False):
    """A slice for each GPU, as in Kubernetes 1.34, or with `split` one more for the counter sets, as from 1.35."""
    sets, devices = zip(*map(mig_gpu, range(gpus)), strict=True)
    parts = (
        [([], sets), *((each, ()) for each in devices)]
        if split
        else [(d, [s]) for d, s in zip(devices, sets, strict=True)]
    )
    return [
        resource_slice(place, listed, part=part, parts=len(parts), sharedCounters=list(shared))
        for part, (listed, shared) in enumerate(parts)
    ]


def profile(name):
    return f'device.attributes["{GPUS}"].profile == "{name}"'


def shared_device(device, **capacities):
    """Each capacity is a value, or a pair of a value and its request policy."""
    pairs = {name: each if isinstance(each, tuple) else (each, None) for name, each in capacities.items()}
    listed = {
        name: {"value": value} | ({"requestPolicy": policy} if policy else {})
        for name, (value, policy) in pairs.items()
    }
    return device | {"allowMultipleAllocations": True, "capacity": listed}


def taint_rule(name, effect="NoSchedule", value="", **selector):
    return {
        "metadata": {"name": name},
        "spec": {"deviceSelector": selector, "taint": {"key": name, "value": value, "effect": effect}},
    }


def resource_slice(place, devices, driver=GPUS, part=0, parts=1, generation=1, **fields):
    """A place of None means all nodes. Other keywords are fields of the spec."""
    pool = {"name": place or "fabric", "generation": generation, "resourceSliceCount": parts}
    reach = {"nodeName": place} if place else {"allNodes": True}
    spec = {"driver": driver, "pool": pool, "devices": devices, **reach, **fields}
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
    entries = found["status"].get("resourceClaimStatuses") or found["spec"].get("resourceClaims")
    entries = entries or [found["status"]["extendedResourceClaimStatus"]]
    return api.get("resourceclaims", entries[0]["resourceClaimName"])


def devices_of(api, name):
    return sorted(result["device"] for result in results_of(claim_of(api, name)))


def audit(api):
    """Nothing is overcommitted, and the claims of each bound pod are protected and reserved for it."""
    pods = api.list("pods", fieldSelector="spec.nodeName!=")
    claims = {claim["metadata"]["name"]: claim for claim in api.list("resourceclaims")}
    slices = [each["spec"] for each in api.list("resourceslices")]
    listed = {
        (spec["driver"], spec["pool"]["name"], one["name"]): (spec, one)
        for spec in slices
        for one in spec.get("devices") or ()
    }
    _audit_consumption(
        [one for each in claims.values() for one in results_of(each) if not one.get("adminAccess")], listed
    )
    for found in pods:
        status, place = found["status"], found["spec"]["nodeName"]
        entries = [
            *status.get("resourceClaimStatuses", ()),
            *found["spec"].get("resourceClaims", ()),
            status.get("extendedResourceClaimStatus", {}),
        ]
        for claim in (claims[entry["resourceClaimName"]] for entry in entries if "resourceClaimName" in entry):
            assert FINALIZER in claim["metadata"]["finalizers"]
            assert found["metadata"]["uid"] in [consumer["uid"] for consumer in claim["status"]["reservedFor"]]
            for result in results_of(claim):
                spec, device = listed[result["driver"], result["pool"], result["device"]]
                assert (spec.get("nodeName") or device.get("nodeName")) in (place, None)


def _audit_consumption(results, listed):
    by_device, excess = defaultdict(list), Counter()
    for result in results:
        by_device[result["driver"], result["pool"], result["device"]].append(result)
    for address, users in by_device.items():
        assert len(users) == 1 or all("shareID" in each for each in users), f"{address} is allocated twice"
        spec, device = listed.get(address, ({}, {}))
        for name, capacity in device.get("capacity", {}).items():
            consumed = sum(quantity_value(each.get("consumedCapacity", {}).get(name, "0")) for each in users)
            excess[address, name] = consumed - quantity_value(capacity["value"])
        totals = {each["name"]: each["counters"] for each in spec.get("sharedCounters", ())}
        for use in device.get("consumesCounters", ()):
            for name, amount in use["counters"].items():
                key = address[:2], use["counterSet"], name
                excess.setdefault(key, -quantity_value(totals[use["counterSet"]][name]["value"]))
                excess[key] += quantity_value(amount["value"])
    assert not +excess
