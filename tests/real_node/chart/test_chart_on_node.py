"""The image and the chart, run by the real kubelet. `scripts/test_node.py --chart` runs this file, and CI does not."""

import compileall
import sys

import pytest

from tests.kubernetes.support.lab import NAMESPACE, RELEASE
from tests.kubernetes.support.webhook import is_called
from tests.real_node import images
from tests.real_node.node import GPU, NodeLab
from tests.real_node.pods import eventually, job_of, pod_names, script_pod
from tests.real_node.root import unpack_debian
from tests.support import dockerfile, require

pytestmark = pytest.mark.timeout(3600)

PODS = "10.244.0.0/24"


def build_image(directory):
    """Debian's Python takes the place of the Dockerfile's base image, which only a registry has."""
    require(sys.version_info[:2] == (3, 11), "Python 3.11, like the image")
    base, top = directory / "base", directory / "top"
    unpack_debian(["python3.11", "libstdc++6"], base)
    compileall.compile_dir(base / "usr/lib/python3.11", quiet=2, ddir="/usr/lib/python3.11")

    prefix = top / dockerfile.PREFIX.lstrip("/")
    dockerfile.run_build_stage(directory / "source", prefix)
    (prefix / "pyvenv.cfg").write_text("home = /usr/bin\n")
    (prefix / "bin/python").unlink()
    (prefix / "bin/python").symlink_to("/usr/bin/python3.11")
    script = prefix / "bin/moorage"
    script.write_text(script.read_text().replace(str(prefix), dockerfile.PREFIX))

    layers = [images.layer(base), images.layer(top)]
    print(f"The base has {len(layers[0]) / 1e6:.0f} MB, and Moorage's layer {len(layers[1]) / 1e6:.0f} MB.")
    images.write_archive(directory / "image.tar", layers, {"localhost/moorage:1": dockerfile.image_config()})
    return directory / "image.tar"


def test_the_chart_runs_from_the_image_and_schedules_a_job(tmp_path_factory):
    image = build_image(tmp_path_factory.mktemp("image"))
    flags = "--endpoint-reconciler-type=lease", "--service-cluster-ip-range=10.96.0.0/16"
    with NodeLab(tmp_path_factory.mktemp("node"), flags, extra_disk=image) as lab:
        api, guest = lab.api, lab.guest
        guest.run("ctr -n k8s.io images import /dev/vda", seconds=1200)
        # QEMU answers only addresses of the guest's own subnet.
        guest.run(f"/usr/sbin/iptables -t nat -A POSTROUTING -s {PODS} ! -d {PODS} -j MASQUERADE")
        flags = f"--kubeconfig=/etc/kubernetes/kubeconfig --cluster-cidr={PODS} --conntrack-max-per-core=0"
        guest.start("kube-proxy", f"kube-proxy {flags}")
        lab.start_kube_scheduler()  # It places Moorage's own pods.
        values = "replicaCount=1,image.repository=localhost/moorage,image.tag=1,image.pullPolicy=Never"
        lab.run("helm", "upgrade", *RELEASE, f"--set={values}")
        eventually(lambda: all(each["status"].get("readyReplicas") for each in api.list("deployments")), seconds=900)
        eventually(lambda: is_called(api))

        api.create("jobs", job_of(script_pod("job", "echo moored", 1, {GPU: 1}, schedulerName="default-scheduler")))
        eventually(lambda: api.get("jobs", "job")["status"].get("succeeded"))
        [name] = pod_names(api)
        assert (api.get("pods", name)["spec"]["schedulerName"], lab.logs(name)) == ("yunikorn", "moored\n")
        for pod in api.list("pods", NAMESPACE):
            assert not any(status["restartCount"] for status in pod["status"]["containerStatuses"])
            assert "Traceback" not in lab.logs(pod["metadata"]["name"], NAMESPACE)
