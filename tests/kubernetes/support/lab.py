"""A real Kubernetes control plane on loopback, and the processes that tests run against it."""

import json
import os
import secrets
import subprocess
import time
from datetime import datetime
from functools import partial

import urllib3
from urllib3.exceptions import HTTPError

from tests import support
from tests.kubernetes.support.api import Api, ApiError
from tests.kubernetes.support.etcd import Snapshot
from tests.support import MOORAGE, PROJECT, free_port
from tests.support.tools import tool

NAMESPACE = "moorage"
RELEASE = ["moorage", PROJECT / "deploy/helm/moorage", f"--namespace={NAMESPACE}"]
# The webhook trusts the accounts of kube-system, so tests may write any identity on a pod.
ADMINISTRATOR = "system:serviceaccount:kube-system:lab"
# What is beta and on by default from Kubernetes 1.36.
DRA_FEATURES = "ConsumableCapacity DeviceBindingConditions DeviceTaints ExtendedResource PartitionableDevices"
DRA_GATES = "--feature-gates=" + ",".join(f"DRA{feature}=true" for feature in DRA_FEATURES.split())
DRA_FLAGS = [DRA_GATES, "--runtime-config=resource.k8s.io/v1alpha3=true"]

eventually = partial(support.eventually, not_yet=(AssertionError, ApiError, HTTPError, OSError))


class Process:
    """A server that writes to a log file, and never outlives the test run."""

    def __init__(self, command, log_path, environment):
        self.log_path = log_path
        with log_path.open("ab") as log:
            self.popen = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *map(str, command)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={"PATH": os.environ["PATH"], **environment},
            )

    def log(self):
        return self.log_path.read_text(errors="replace")

    def wait_for(self, probe, seconds=120):
        """Like `eventually`, but gives up as soon as the process has exited."""

        def probe_while_alive():
            if self.popen.poll() is not None:
                raise RuntimeError(f"{self.log_path.stem} exited with {self.popen.returncode}:\n{self.log()[-4000:]}")
            return probe()

        return eventually(probe_while_alive, seconds)

    def stop(self):
        """Ask it to end, and return its exit status."""
        self.popen.terminate()
        return self.popen.wait(60)

    def kill(self):
        self.popen.kill()
        self.popen.wait()


class Scheduler(Process):
    def __init__(self, options, log_path, environment):
        address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{address}"
        super().__init__([*MOORAGE, "serve", "--kubernetes", "--listen", address, *options], log_path, environment)

    def get(self, path):
        """The JSON at one of its HTTP routes."""
        response = urllib3.request("GET", self.url + path, retries=False, timeout=60)
        assert response.status == 200, f"{path}: {response.status} {response.data}"
        return response.json()


class Lab:
    """etcd, the API server and the controllers. There is no kubelet, and no scheduler until a test starts one."""

    def __init__(self, directory):
        self.directory = directory
        self.servers = {}
        self.test_processes = []
        self.port = free_port()
        self.etcd_url = f"http://127.0.0.1:{free_port()}"
        # The API server makes its own certificate, whose key also signs the tokens of service accounts.
        self.authority, self.key = directory / "apiserver.crt", directory / "apiserver.key"
        self.api = Api(f"https://127.0.0.1:{self.port}", self.authority, secrets.token_hex(16))
        (directory / "tokens.csv").write_text(f"{self.api.token},{ADMINISTRATOR},lab,system:masters\n")
        self.kubeconfig = self.write_kubeconfig("administrator", {"token": self.api.token})

    def __enter__(self):
        try:
            self._start_etcd()
            self.start_apiserver()
            controllers = self._start_controllers()
            self.environment = self.install()
            controllers.wait_for(lambda: self.api.get("serviceaccounts", "default"))
            controllers.wait_for(lambda: self.api.get("serviceaccounts", "default", NAMESPACE))
            controllers.wait_for(lambda: self.api.get("configmaps", "kube-root-ca.crt", NAMESPACE))
            controllers.wait_for(lambda: self.api.get("deployments", "moorage", NAMESPACE)["status"])
            controllers.wait_for(lambda: self.api.get("deployments", "moorage-webhook", NAMESPACE)["status"])
            controllers.wait_for(lambda: self.api.get("resourcequotas", "moorage", NAMESPACE)["status"])
            self.snapshot = Snapshot(self.etcd_url)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in [*self.test_processes, *self.servers.values()]:
            process.kill()

    def reset(self):
        """End what a test started, and put every object back as it was after the install."""
        while self.test_processes:
            self.test_processes.pop().kill()
        if self.servers["kube-apiserver"].popen.poll() is not None:
            self.start_apiserver()
        self.snapshot.restore()

    def write_kubeconfig(self, name, credentials):
        cluster = {"server": self.api.url, "certificate-authority": str(self.authority)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": name, "user": credentials}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": name}}],
            "current-context": "lab",
        }
        path = self.directory / f"{name}.kubeconfig"
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return path

    def token(self, account, namespace=NAMESPACE):
        """A token of a service account."""
        path = self.api.path("serviceaccounts", f"{account}/token", namespace)
        return self.api.call("POST", path, {"spec": {"expirationSeconds": 86400}})["status"]["token"]

    def user(self, name, groups=(), role="edit"):
        """A client for an ordinary user, who holds `role` in every namespace."""
        binding = {
            "metadata": {"generateName": "lab-user-"},
            "roleRef": {"kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "User", "name": name}],
        }
        self.api.create("clusterrolebindings", binding)
        client = self.api.as_user(name, groups)
        eventually(lambda: client.list("pods", limit=1) is not None)
        return client

    def configure(self, queues=None, settings=None, name="yunikorn-configs"):
        """Write a whole ConfigMap: the text of queues.yaml, and settings such as `{"log.level": "DEBUG"}`."""
        data = {**({"queues.yaml": queues} if queues else {}), **(settings or {})}
        write = self.api.replace if self.api.get("configmaps", name, NAMESPACE) else self.api.create
        write("configmaps", {"metadata": {"name": name, "namespace": NAMESPACE}, "data": data})

    def run(self, program, *words, check=True):
        """Run helm or kubectl as the administrator, and return the finished process."""
        environment = {"KUBECONFIG": str(self.kubeconfig), "HOME": str(self.directory)}
        command = [tool(program), *map(str, words)]
        finished = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        assert not (check and finished.returncode), finished.stderr
        return finished

    def install(self, *assignments):
        """Install or upgrade the chart, with values as `helm --set` takes them. Returns the environment of its pods."""
        # No kubelet would run the chart's pods, and they would be in every test's way.
        values = [f"--set={assignment}" for assignment in ("replicaCount=0", *assignments)]
        self.run("helm", "upgrade", "--install", *RELEASE, "--create-namespace", *values)
        if validator := self.api.get("validatingwebhookconfigurations", "moorage-identity"):
            # Identities count only on pods that are younger than the validating webhook, and times are whole seconds.
            installed = datetime.fromisoformat(validator["metadata"]["creationTimestamp"])
            time.sleep(max(0, installed.timestamp() + 1.05 - time.time()))
        kubeconfig = self.write_kubeconfig(f"moorage-{time.monotonic_ns()}", {"token": self.token("moorage")})
        return {"KUBECONFIG": str(kubeconfig), "NAMESPACE": NAMESPACE}

    def start_scheduler(self, *options, **environment):
        """Start `moorage serve --kubernetes` as the chart's ServiceAccount. It is not yet ready when this returns."""
        log_path = self.log_path("moorage")
        state = {"MOORAGE_STATE_DIR": str(log_path.with_suffix(".state"))}  # Like a pod, it starts with none.
        return self.track(Scheduler(options, log_path, self.environment | state | environment))

    def resize_option(self):
        """The option with which a scheduler answers where the API server asks about resizes. One at a time can."""
        return f"--resize-webhook={self.api.get('services', 'moorage-resize', NAMESPACE)['spec']['clusterIP']}:9090"

    def start_kube_scheduler(self, *flags):
        """Start Kubernetes' own scheduler, which takes the pods of `default-scheduler`."""
        command = [tool("kube-scheduler"), *self._component_flags(), *flags]
        return self.track(Process(command, self.log_path("kube-scheduler"), {}))

    def start_configured_kube_scheduler(self, *flags, **fields):
        """`fields` are those of a KubeSchedulerConfiguration."""
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(self.kubeconfig), "qps": 5000, "burst": 5000},
        }
        path = self.directory / "kube-scheduler.json"
        path.write_text(json.dumps(config | fields))
        return self.start_kube_scheduler(f"--config={path}", *flags)

    def stop_apiserver(self):
        self.servers["kube-apiserver"].kill()

    def start_apiserver(self, *flags):
        server = self._start_server(
            "kube-apiserver",
            f"--etcd-servers={self.etcd_url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.port}",
            f"--cert-dir={self.directory}",
            f"--token-auth-file={self.directory / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={self.api.url}",
            f"--service-account-key-file={self.key}",
            f"--service-account-signing-key-file={self.key}",
            # Services get loopback addresses, so a webhook can listen where the API server looks for it.
            "--service-cluster-ip-range=127.96.0.0/16",
            "--endpoint-reconciler-type=none",
            # Nothing would lift the not-ready taint that this plugin gives to new nodes.
            "--disable-admission-plugins=TaintNodesByCondition",
            *DRA_FLAGS,
            *flags,
        )
        server.wait_for(lambda: self.api.open("GET", "/readyz").data == b"ok")

    def restart_apiserver(self, *flags):
        self.stop_apiserver()
        self.start_apiserver(*flags)

    def _start_etcd(self):
        peer_url = f"http://127.0.0.1:{free_port()}"
        self._start_server(
            "etcd",
            f"--data-dir={self.directory / 'etcd'}",
            f"--listen-client-urls={self.etcd_url}",
            f"--advertise-client-urls={self.etcd_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
        )

    def _start_controllers(self):
        return self._start_server(
            "kube-controller-manager",
            *self._component_flags(),
            # Without heartbeats, the node lifecycle controller would taint every node.
            "--controllers=*,-node-lifecycle-controller",
            "--use-service-account-credentials",
            "--feature-gates=DRAExtendedResource=true",
            # The volume controller tries a failed step again only this often, by default every 15 s.
            "--pvclaimbinder-sync-period=2s",
            f"--service-account-private-key-file={self.key}",
            f"--root-ca-file={self.authority}",
            f"--flex-volume-plugin-dir={self.directory / 'volume-plugins'}",
        )

    def _component_flags(self):
        return [
            f"--kubeconfig={self.kubeconfig}",
            "--bind-address=127.0.0.1",
            "--secure-port=0",
            "--leader-elect=false",
            "--kube-api-qps=5000",
            "--kube-api-burst=5000",
        ]

    def _start_server(self, name, *flags):
        self.servers[name] = Process([tool(name), *flags], self.directory / f"{name}.log", {})
        return self.servers[name]

    def log_path(self, name):
        return self.directory / f"{name}-{time.monotonic_ns()}.log"

    def track(self, process):
        """Have a process ended by the next reset."""
        self.test_processes.append(process)
        return process
