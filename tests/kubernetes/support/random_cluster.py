"""A small cluster with random constraints of every kind. Few names are used, so that rules often collide."""

import random

from tests.kubernetes.support import builders, storage
from tests.kubernetes.support.storage import DRIVER, HOSTNAME, SELECTED_NODE, ZONE

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
OLD_ZONE = "failure-domain.beta.kubernetes.io/zone"
EBS = "ebs.csi.aws.com"
NAMESPACES = {"default": {}, "team-a": {"stage": "test"}, "team-b": {"stage": "live"}}
NODE_LABELS = {ZONE: ["a", "b", "c"], "rack": ["r1", "r2", "r3", "r4"], "cores": ["8", "016", "64", "many"]}
POD_LABELS = {"app": ["web", "db", "cache", "batch", "queue"], "tier": ["front", "back"], "revision": ["1", "2"]}
TAINTS = [
    {"key": key, "value": value, "effect": effect}
    for key, value in [("gpu", "yes"), ("gpu", ""), ("spot", "yes")]
    for effect in ("NoSchedule", "NoExecute", "PreferNoSchedule")
]


class RandomCluster:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.nodes = [f"node-{number}" for number in range(12)]
        self.claims = []

    def chance(self, probability):
        return self.random.random() < probability

    def one(self, choices):
        return self.random.choice(list(choices))

    def some(self, choices, most=2):
        return self.random.sample(list(choices), self.random.randint(1, min(most, len(choices))))

    def several(self, make):
        return [make() for _ in range(self.one([1, 1, 2]))]

    def labels(self, choices, probability):
        return {key: self.one(values) for key, values in choices.items() if self.chance(probability)}

    def objects(self):
        """Nodes and storage, as pairs of a resource and a body."""
        for name in self.nodes:
            labels = self.labels(NODE_LABELS, 0.85) | self.labels({OLD_ZONE: "abc"}, 0.15)
            taints = self.some(TAINTS, 1) if self.chance(0.25) else []
            yield "nodes", builders.node(name, labels=labels, taints=taints, unschedulable=self.chance(0.1))
            if self.chance(0.8):
                yield "csinodes", storage.csi_node(name, {DRIVER: self.one([1, 2, 3]), EBS: self.one([1, 2])})
        yield from self.classes()
        for number in range(30):
            yield "persistentvolumes", self.free_volume(f"free-{number}")
        for number in range(14):
            yield from self.bound_pair(f"bound-{number}")
        for number in range(20):
            self.claims.append(f"open-{number}")
            selected = {SELECTED_NODE: self.one(self.nodes)} if self.chance(0.1) else {}
            yield "persistentvolumeclaims", storage.claim(self.claims[-1], annotations=selected, **self.claim_spec())

    def classes(self):
        zones = [{"matchLabelExpressions": [{"key": ZONE, "values": self.some("abc")}]}]
        yield "storageclasses", storage.storage_class("local", "kubernetes.io/no-provisioner")
        yield "storageclasses", storage.storage_class("zonal", allowedTopologies=zones)
        yield "storageclasses", storage.storage_class("old", "kubernetes.io/aws-ebs")
        yield "storageclasses", storage.storage_class("at-once", mode="Immediate")
        yield "storageclasses", storage.storage_class("pooled", "pools.example.com")
        yield "csidrivers", {"metadata": {"name": "pools.example.com"}, "spec": {"storageCapacity": True}}
        for number in range(8):
            where = self.one([{HOSTNAME: self.one(self.nodes)}, {"rack": self.one(NODE_LABELS["rack"])}])
            pool = {"storageClassName": "pooled", "nodeTopology": {"matchLabels": where}}
            sizes = {name: f"{self.one([1, 2, 4])}Gi" for name in ("capacity", "maximumVolumeSize") if self.chance(0.7)}
            yield "csistoragecapacities", {"metadata": {"name": f"pool-{number}"}, **pool, **sizes}

    def free_volume(self, name):
        return storage.volume(
            name,
            self.one(["local"] * 8 + ["zonal", "pooled"]),
            self.one([1, 2, 4]),
            modes=self.one([["ReadWriteOnce"], ["ReadWriteOnce", "ReadWriteMany"]]),
            labels=self.labels({"speed": ["fast", "slow"]}, 0.8),
            only=(HOSTNAME, self.one(self.nodes)) if self.chance(0.95) else (ZONE, self.one("abc")),
            volumeMode="Block" if self.chance(0.1) else "Filesystem",
        )

    def bound_pair(self, name):
        self.claims.append(name)
        modes = ["ReadWriteOncePod" if self.chance(0.25) else "ReadWriteOnce"]
        zones = {self.one([ZONE, OLD_ZONE]): "__".join(self.some("abc"))} if self.chance(0.4) else {}
        only = ("rack", *self.some(NODE_LABELS["rack"], 3)) if self.chance(0.3) else None
        source = {"awsElasticBlockStore": {"volumeID": f"vol-{name}"}} if not zones and self.chance(0.25) else None
        yield "persistentvolumes", storage.volume(name, "kept", modes=modes, labels=zones, only=only, source=source)
        yield "persistentvolumeclaims", storage.claim(name, "kept", modes=modes, volumeName=name)
        if self.chance(0.3):
            yield "volumeattachments", storage.attachment(name, self.one(self.nodes))

    def claim_spec(self):
        spec = {
            "class_name": self.one(["local"] * 8 + ["zonal", "pooled"] * 3 + ["old", "at-once", "unknown"]),
            "size": self.one([1, 2, 3]),
            "modes": ["ReadWriteMany" if self.chance(0.2) else "ReadWriteOnce"],
        }
        return spec | ({"selector": {"matchLabels": {"speed": "fast"}}} if self.chance(0.2) else {})

    def running_pod(self, name):
        """A pod that is bound already, whatever its rules say."""
        kinds = self.some([self.anti_affinity, self.affinity, dict, *[self.ports, self.volumes] * 3], 3)
        pod = self.pod(name, kinds)
        pod["spec"] |= {"nodeName": self.one(self.nodes), "tolerations": [{"operator": "Exists"}]}
        return pod

    def probe(self, name):
        kinds = [self.node_affinity, self.affinity, self.anti_affinity, self.spread, self.ports, self.volumes]
        pod = self.pod(name, self.some([*kinds, self.spread, self.volumes], 3))
        if self.chance(0.8):
            pod["spec"]["tolerations"] = self.several(self.toleration)
        return pod

    def pod(self, name, kinds):
        spec = {}
        for kind in kinds:
            part = kind()
            spec |= part | {"affinity": spec.get("affinity", {}) | part.get("affinity", {})}
        namespace = "default" if "volumes" in spec or self.chance(0.5) else self.one(NAMESPACES)
        labels = self.labels(POD_LABELS, 0.8)
        return builders.pod(name, "1m", namespace=namespace, labels=labels, schedulerName="default-scheduler", **spec)

    def toleration(self):
        taint = self.one([*TAINTS, {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}])
        effect = {"effect": taint["effect"]} if self.chance(0.5) else {}
        exact = {"key": taint["key"], "value": taint.get("value", "")}
        return effect | self.one([exact, {"key": taint["key"], "operator": "Exists"}, {"operator": "Exists"}])

    def expression(self, choices, operators=("In", "In", "NotIn", "Exists", "DoesNotExist")):
        key, operator = self.one(choices), self.one(operators)
        return {"key": key, "operator": operator, "values": self.some(choices[key]) if "In" in operator else []}

    def node_term(self):
        term = {"matchExpressions": self.several(lambda: self.expression(NODE_LABELS)) if self.chance(0.7) else []}
        if self.chance(0.3):
            bound = {"key": "cores", "operator": self.one(["Gt", "Lt"]), "values": [self.one(["8", "16", "20", "x"])]}
            term["matchExpressions"].append(bound)
        if self.chance(0.25):
            operator = self.one(["In", "NotIn"])
            term["matchFields"] = [{"key": "metadata.name", "operator": operator, "values": [self.one(self.nodes)]}]
        return term

    def node_affinity(self):
        required = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": self.several(self.node_term)}}}
        return {"nodeSelector": self.labels(NODE_LABELS, 0.15), "affinity": required if self.chance(0.8) else {}}

    def peer_term(self):
        term = {"topologyKey": self.one([HOSTNAME, HOSTNAME, ZONE, "rack"])}
        if self.chance(0.96):
            choices = {"app": [*POD_LABELS["app"], "new"]}
            term["labelSelector"] = self.one(
                [{"matchLabels": self.labels(choices, 0.95)}] * 3
                + [{"matchExpressions": self.several(lambda: self.expression(choices | {"tier": ["front", "back"]}))}]
            )
            if self.chance(0.3):
                term["matchLabelKeys"] = ["revision"]
        return term

    def affinity_term(self):
        term = self.peer_term()
        if "matchLabelKeys" in term and self.chance(0.5):
            term["mismatchLabelKeys"] = term.pop("matchLabelKeys")
        if self.chance(0.2):
            term["namespaces"] = self.some(NAMESPACES)
        if self.chance(0.25):
            term["namespaceSelector"] = {"matchLabels": self.labels({"stage": ["test", "live"]}, 0.7)}
        return term

    def affinity(self):
        return {"affinity": {"podAffinity": {REQUIRED: self.several(self.affinity_term)}}}

    def anti_affinity(self):
        return {"affinity": {"podAntiAffinity": {REQUIRED: self.several(self.affinity_term)}}}

    def spread(self, hard=0.9):
        constraints = {}
        for term in self.several(self.peer_term):
            is_hard = self.chance(hard)
            constraints[term["topologyKey"]] = term | {
                "maxSkew": self.one([1, 1, 1, 2]),
                "whenUnsatisfiable": "DoNotSchedule" if is_hard else "ScheduleAnyway",
                **self.labels({"minDomains": [2, 3, 4, 20]} if is_hard else {}, 0.3),
                **self.labels(dict.fromkeys(["nodeAffinityPolicy", "nodeTaintsPolicy"], ("Honor", "Ignore")), 0.6),
            }
        return {"topologySpreadConstraints": list(constraints.values())}

    def soft_spread(self):
        return self.spread(hard=0.15)

    def weighted(self, field, make):
        return {PREFERRED: self.several(lambda: {"weight": self.one([1, 7, 50, 100]), field: make()})}

    def preferred_affinity(self):
        return {"affinity": {"podAffinity": self.weighted("podAffinityTerm", self.affinity_term)}}

    def preferred_anti_affinity(self):
        return {"affinity": {"podAntiAffinity": self.weighted("podAffinityTerm", self.affinity_term)}}

    def preferred_nodes(self):
        def term():
            return {"matchExpressions": [self.expression(NODE_LABELS)]}

        return {"affinity": {"nodeAffinity": self.weighted("preference", term)}}

    def ports(self):
        number = self.one([80, 443])
        port = {"containerPort": number, "protocol": self.one(["TCP", "TCP", "UDP"])}
        if self.chance(0.2):
            return {"hostNetwork": True, "containers": [{"name": "main", "image": "pause", "ports": [port]}]}
        port |= {"hostPort": number, "hostIP": self.one(["", "0.0.0.0", "127.0.0.1", "127.0.0.2"])}
        container = {"name": "main", "image": "pause", "ports": [port]}
        early = container | {"name": "early"} | self.labels({"restartPolicy": ["Always"]}, 0.5)
        return self.one([{"containers": [container]}, {"initContainers": [early]}])

    def volumes(self):
        sources = [self.volume_source() for _ in range(self.one([1, 1, 2, 3]))]
        # kube-scheduler wants two free volumes for an unbound claim that is mounted twice. One is enough.
        sources = {str(source): source for source in sources}.values()
        return {"volumes": [{"name": f"data-{number}", **source} for number, source in enumerate(sources)]}

    def volume_source(self):
        if self.chance(0.75):
            return {"persistentVolumeClaim": {"claimName": self.one([*self.claims, "absent"])}}
        disk, read_only = self.one(["one", "two"]), {"readOnly": self.chance(0.5)}
        monitors = self.some(["127.0.0.1:1", "127.0.0.1:2", "127.0.0.1:3"])
        return self.one(
            [
                {"ephemeral": {"volumeClaimTemplate": {"spec": storage.claim("", **self.claim_spec())["spec"]}}},
                {"awsElasticBlockStore": {"volumeID": f"vol-{disk}", **read_only}},
                {"gcePersistentDisk": {"pdName": disk, **read_only}},
                {
                    "iscsi": {
                        "targetPortal": "127.0.0.1",
                        "iqn": f"iqn.2020-01.com.example:{disk}",
                        "lun": 0,
                        **read_only,
                    }
                },
                {"rbd": {"monitors": monitors, "image": disk, **read_only}},
            ]
        )
