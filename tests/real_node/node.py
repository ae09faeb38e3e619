"""The lab's control plane, with one real node: a kubelet and containerd in the guest."""

import base64
import contextlib
import json

from tests.kubernetes.support.lab import NAMESPACE, Lab, eventually
from tests.kubernetes.support.topology import GROUP, REPORTS, define_reports
from tests.real_node.device_plugin import SOCKETS, DevicePlugin
from tests.real_node.egress import EgressProxy
from tests.real_node.guest import ADDRESS, CPUS, HOST_ADDRESS, Guest

NODE = "real-node"
GPU, NIC = "nvidia.com/gpu", "example.com/nic"
DEVICES = {GPU: {"gpu0": [0], "gpu1": [0], "gpu2": [1], "gpu3": [1]}, NIC: {"nic0": [0, 1]}}
"""The NUMA nodes of each device."""
RESERVED_CPU = 0
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "cgroupDriver": "cgroupfs",
    # Its port can be reached only through ssh.
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cpuManagerPolicy": "static",
    "cpuManagerReconcilePeriod": "60s",
    "reservedSystemCPUs": str(RESERVED_CPU),
    "staticPodPath": "/etc/kubernetes/manifests",
    "clusterDNS": [ADDRESS],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    "nodeStatusUpdateFrequency": "2s",
    "imageGCHighThresholdPercent": 100,
    "runtimeRequestTimeout": "10m",
    "makeIPTablesUtilChains": False,
    "cpuCFSQuota": False,
    "evictionHard": {"memory.available": "50Mi"},
}


class NodeLab(Lab):
    """The node has 1 + 2 allocatable CPUs and 2 + 2 GPUs on its two NUMA nodes, and one NIC that is on both."""

    def __init__(self, directory, apiserver_flags=(), extra_disk=None):
        super().__init__(directory)
        self.apiserver_flags, self.extra_disk = apiserver_flags, extra_disk
        self.topology_manager = None
        self._cleanup = contextlib.ExitStack()

    def __enter__(self):
        try:
            self.plugins = [self._owned(DevicePlugin(*entry)) for entry in DEVICES.items()]
            ports = [self.port, *(plugin.port for plugin in self.plugins)]
            self.guest = self._owned(Guest(self.directory, ports, self.extra_disk))
            self.proxy = self._owned(EgressProxy(self.directory, self.guest))
            super().__enter__()
            define_reports(self.api)
            self.guest.wait_until_up()
            self._write_guest_files()
            eventually(lambda: self.guest.run("ctr -n k8s.io images import /root/images.tar"), 300)
            self.use_topology_manager("single-numa-node", "container")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._cleanup.close()
        super().__exit__()

    def start_apiserver(self, *flags):
        super().start_apiserver(
            f"--advertise-address={HOST_ADDRESS}",
            f"--egress-selector-config-file={self.proxy.config}",
            "--kubelet-preferred-address-types=InternalIP",
            *self.apiserver_flags,
            *flags,
        )

    def reset(self):
        """End what a test started, and delete what it made. The node stays."""
        while self.test_processes:
            self.test_processes.pop().kill()
        for resource in "leases", "configmaps":
            for name in {each["metadata"]["name"] for each in self.api.list(resource, NAMESPACE)}:
                if resource == "leases" or name == "yunikorn-configs":
                    self.api.delete(resource, name, NAMESPACE)
        self.api.delete("jobs", "", propagationPolicy="Background")
        eventually(lambda: not self.api.delete("pods", "", gracePeriodSeconds=0)["items"], 120)
        self.api.patch("nodes", NODE, {"spec": {"unschedulable": None}})
        self.report_topology()

    def use_topology_manager(self, policy, scope):
        """Restart the kubelet with these settings, unless it has them. The node must have no pods."""
        if self.topology_manager == (policy, scope):
            return
        self.topology_manager = policy, scope
        self.guest.stop("kubelet")
        if self.api.get("nodes", NODE):
            self.api.delete("nodes", NODE)  # It would show the last kubelet's status.
        settings = KUBELET | {"topologyManagerPolicy": policy, "topologyManagerScope": scope}
        self.guest.write("/etc/kubernetes/kubelet.json", json.dumps(settings))
        flags = "--config=/etc/kubernetes/kubelet.json --kubeconfig=/etc/kubernetes/kubeconfig"
        kubelet = self.guest.start("kubelet", f"kubelet {flags} --node-ip={ADDRESS} --housekeeping-interval=60s")
        kubelet.wait_for(self._is_ready, 300)
        for plugin in self.plugins:
            plugin.register(self.guest)
        kubelet.wait_for(
            lambda: self._is_ready(**{resource: str(len(found)) for resource, found in DEVICES.items()}), 120
        )
        self.report_topology()

    def report_topology(self):
        """Write the NodeResourceTopology. As Node Feature Discovery does, it counts a device in each of its zones."""
        cpus, devices = self._assigned()
        zones = []
        for numa, own in CPUS.items():
            counts = {"cpu": (own, own - {RESERVED_CPU}, own - {RESERVED_CPU} - cpus)}
            for resource, found in DEVICES.items():
                near = {name for name, nodes in found.items() if numa in nodes}
                counts[resource] = near, near, near - devices
            resources = [
                {"name": name, "capacity": len(capacity), "allocatable": len(allocatable), "available": len(available)}
                for name, (capacity, allocatable, available) in counts.items()
            ]
            zones.append({"name": f"node-{numa}", "type": "Node", "resources": resources})
        names = "topologyManagerPolicy", "topologyManagerScope"
        attributes = [{"name": name, "value": value} for name, value in zip(names, self.topology_manager, strict=True)]
        if not self.api.get(REPORTS, NODE):
            kind = {"apiVersion": f"{GROUP}/v1alpha2", "kind": "NodeResourceTopology"}
            self.api.create(REPORTS, kind | {"metadata": {"name": NODE}})
        self.api.patch(REPORTS, NODE, {"attributes": attributes, "zones": zones})

    def start_dns(self):
        """CoreDNS, at the address that pods have as their name server."""
        zone = "kubernetes cluster.local {\nkubeconfig /etc/kubernetes/kubeconfig\n}"
        self.guest.write("/etc/Corefile", f".:53 {{\nbind {ADDRESS}\n{zone}\n}}\n")
        self.guest.start("coredns", "coredns -conf /etc/Corefile")

    def logs(self, pod, namespace="default"):
        return self.api.open("GET", self.api.path("pods", f"{pod}/log", namespace)).data.decode()

    def _assigned(self):
        """The CPUs and devices that the kubelet has given to live pods. Its files also list pods that have gone."""
        pods = self.api.list("pods", fieldSelector="status.phase!=Failed,status.phase!=Succeeded")
        live = {pod["metadata"]["uid"] for pod in pods}
        files = self.guest.run(
            f"cat /var/lib/kubelet/cpu_manager_state; echo; cat {SOCKETS}/kubelet_internal_checkpoint"
        )
        cpu_state, device_state = map(json.loads, files.splitlines())
        cpus, devices = set(), set()
        for uid in live:
            for spans in cpu_state.get("entries", {}).get(uid, {}).values():
                for ends in (span.split("-") for span in spans.split(",")):
                    cpus.update(range(int(ends[0]), int(ends[-1]) + 1))
        for entry in device_state["Data"]["PodDeviceEntries"] or ():
            if entry["PodUID"] in live:
                devices.update(*entry["DeviceIDs"].values())
        return cpus, devices

    def _is_ready(self, **allocatable):
        status = (self.api.get("nodes", NODE) or {}).get("status", {})
        conditions = {condition["type"]: condition["status"] for condition in status.get("conditions", ())}
        return conditions.get("Ready") == "True" and allocatable.items() <= status["allocatable"].items()

    def _write_guest_files(self):
        config = json.loads(self.kubeconfig.read_text())
        config["clusters"][0]["cluster"] = {
            "server": f"https://{HOST_ADDRESS}:{self.port}",
            "certificate-authority-data": base64.b64encode(self.authority.read_bytes()).decode(),
        }
        self.guest.write("/etc/kubernetes/kubeconfig", json.dumps(config))

    def _owned(self, server):
        self._cleanup.callback(server.kill)
        return server
