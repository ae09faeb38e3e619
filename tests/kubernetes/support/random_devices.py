"""Random clusters with every DRA feature, and random pods that claim their devices.

Some combinations are left out, because kube-scheduler 1.34.3 gets them wrong; `tests/devices/test_claim_search.py`
covers those:

- It compares the values of `distinctAttribute` by pointer, and so accepts equal ones.
- It does not give back a candidate's counters when a taint or a constraint then rejects the candidate.
- For `All` in any but the first entry of `firstAvailable`, it goes on with the first entry after one device.
- It does not count the counters of shared devices, and may take one shared device twice for one request.
- It checks the capacity of a request's nth device against the nth device of the slice. So slices here are uniform and
  long enough, and a shared device has a slice to itself.
"""

import random

from tests.kubernetes.support.builders import node, pod
from tests.kubernetes.support.claims import (
    GPUS,
    MIG,
    NICS,
    PCIE_ROOT,
    cel,
    counters,
    exact,
    gpu,
    mig_slices,
    nic,
    profile,
    resource_slice,
    shared_device,
    taint_rule,
    using,
    wants,
)
from tests.kubernetes.support.helpers import GPU

FABRIC, TPUS, ATTACHED = "link.example.com", "tpu.example.com", "attached.example.com"
NODES = [f"n{number}" for number in range(8)]
ADMINS = "admins"
PLAIN = f'device.attributes["{GPUS}"].productName != "A100"'
POLICIES = [
    None,
    {"default": "10G", "validRange": {"min": "10G", "step": "15G", "max": "70G"}},
    {"default": "20G", "validRange": {"min": "20G"}},
    {"default": "25G", "validValues": ["25G", "50G"]},
]


class RandomDevices:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def chance(self, probability):
        return self.random.random() < probability

    def objects(self):
        """Pairs of a resource and a body. NVIDIA's classes are not among them."""
        for driver in NICS, FABRIC, TPUS, ATTACHED:
            yield (
                "deviceclasses",
                {"metadata": {"name": driver}, "spec": {"selectors": cel(f'device.driver == "{driver}"')}},
            )
        for number, name in enumerate(NODES):
            has_plugin = self.chance(0.2)
            resources = {GPU: str(self.random.randint(1, 4))} if has_plugin else {}
            yield "nodes", node(name, 64, resources=resources, labels={"rack": f"r{number % 3}"})
            yield from (("resourceslices", each) for each in self._local_slices(name))
        yield from (("resourceslices", each) for each in self._network_slices())
        yield "devicetaintrules", taint_rule("pool", driver=NICS, pool=self.random.choice(NODES))
        yield "devicetaintrules", taint_rule("device", "NoExecute", "x", driver=GPUS, device="gpu-2")
        by_model = cel(
            'device.attributes["gpu.nvidia.com"].productName == "L4"', f'device.attributes["{GPUS}"].index == 0'
        )
        yield "devicetaintrules", taint_rule("model", deviceClassName=GPUS, selectors=by_model)

    def _local_slices(self, name):
        choice = self.random.choice
        if self.chance(0.4):
            yield from mig_slices(name, choice([1, 2]))
        elif self.chance(0.9):
            model, memory = choice([("H100", "80Gi"), ("L4", "24Gi")])
            gpus = [gpu(number, choice([0, 1]), model, memory) for number in range(choice([3, 4, 8]))]
            for device in gpus:
                device["taints"] = [{"key": "xid", "value": choice("ab"), "effect": "NoSchedule"}] * self.chance(0.15)
            yield resource_slice(name, gpus)
        nics = choice([0, 1, 1, 2])
        for number in range(nics):
            queues = "8", {"default": choice("012"), "validRange": {"min": "0"}}
            device = shared_device(nic(number, number), bandwidth=("100G", choice(POLICIES)), queues=queues)
            yield resource_slice(name, [device], NICS, part=number, parts=nics)

    def _network_slices(self):
        def pool(name, driver, devices, **reach):
            made = resource_slice(None, devices, driver, **({"allNodes": None} | reach))
            made["metadata"]["name"] = made["spec"]["pool"]["name"] = name
            return made

        def in_racks(*racks):
            return {"nodeSelectorTerms": [{"matchExpressions": [{"key": "rack", "operator": "In", "values": racks}]}]}

        links = [{"name": f"link-{number}"} for number in range(4)]
        yield pool("rack", FABRIC, links, nodeSelector=in_racks(*self.random.sample(["r0", "r1", "r2"], 2)))
        yield pool("everywhere", FABRIC, links[:2], allNodes=True)
        conditions = {"bindsToNode": True, "bindingConditions": ["Attached"], "bindingFailureConditions": ["Failed"]}
        yield pool("attached", ATTACHED, [each | conditions for each in links], nodeSelector=in_racks("r1"))

        def tpu(name, hosts, **reach):
            consumed = counters(**dict.fromkeys(hosts, 4))
            return {"name": name, "consumesCounters": [{"counterSet": "chips", "counters": consumed}], **reach}

        tpus = [tpu(name, [name], nodeName=name) for name in NODES[:6]]
        tpus += [tpu(f"rack-{n}", NODES[n:6:3], nodeSelector=in_racks(f"r{n}")) for n in range(3)]
        chips = {"name": "chips", "counters": counters(**dict.fromkeys(NODES[:6], 4))}
        yield pool("tpus", TPUS, tpus, perDeviceNodeSelection=True, sharedCounters=[chips])

    def pod(self, name, is_probe):
        """A pod, and the spec of its claim if it has one. Only probes ask for devices that must be attached first."""
        options = {"schedulerName": "default-scheduler"} if is_probe else {}
        if self.chance(0.12):
            return pod(name, "100m", resources={GPU: str(self.random.randint(1, 3))}, **options), None
        counted_kinds = [self._gpus, self._gpus, self._mig, self._mig, self._nic, self._nic, self._network]
        kinds = counted_kinds + [self._all, lambda: exact(device_class=ATTACHED)] * is_probe
        requests = {f"r{number}": self.random.choice(kinds)() for number in range(self.random.choice([1, 1, 2, 3]))}
        if self.chance(0.15):
            requests["r0"] = [("first", requests["r0"]), ("second", self.random.choice(counted_kinds)())]
        plain = [key for key, each in requests.items() if isinstance(each, dict) and each["selectors"] == cel(PLAIN)]
        counted = [key for key in plain if "count" in requests[key]]
        constraints = [{"matchAttribute": PCIE_ROOT, "requests": counted}] if counted and self.chance(0.5) else []
        if plain and self.chance(0.25):
            requests[plain[0]]["adminAccess"], options["namespace"] = True, ADMINS
        return pod(name, "100m", **using(claim=name), **options), wants(constraints, **requests)

    def _tolerations(self):
        tolerations = [
            {"operator": "Exists"},
            {"key": "xid", "value": "a"},
            {"key": "device", "operator": "Exists", "effect": self.random.choice(["NoSchedule", "NoExecute"])},
            {"key": self.random.choice(["pool", "model"]), "operator": "Exists"},
        ]
        return self.random.sample(tolerations, self.random.choice([0, 0, 1, 2]))

    def _gpus(self):
        memory = (
            {"capacity": {"requests": {"memory": self.random.choice(["30Gi", "50Gi"])}}} if self.chance(0.2) else {}
        )
        only_plain = [PLAIN] * self.chance(0.7)
        return exact(self.random.choice([1, 1, 2, 3]), *only_plain, tolerations=self._tolerations(), **memory)

    def _all(self):
        return exact("All", PLAIN, tolerations=self._tolerations())

    def _mig(self):
        profiles = [profile(self.random.choice(["1g.5gb", "2g.10gb", "3g.20gb", "4g.20gb"]))] * self.chance(0.8)
        return exact(self.random.choice([1, 1, 2]), *profiles, device_class=MIG)

    def _nic(self):
        amounts = {
            "bandwidth": self.random.choice(["5G", "20G", "30G", "60G", "80G"]),
            "queues": self.random.choice("135"),
        }
        requested = {name: amount for name, amount in amounts.items() if self.chance(0.6)}
        return exact(device_class=NICS, capacity={"requests": requested}, tolerations=self._tolerations())

    def _network(self):
        return (
            exact(self.random.choice([1, 1, 2]), device_class=FABRIC) if self.chance(0.5) else exact(device_class=TPUS)
        )
