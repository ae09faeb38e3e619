"""Slurm's commands against the real API server and Job controller. tests/real_node runs their pods."""

import getpass

import pytest

from tests.kubernetes.support.cluster_user import user_environment
from tests.kubernetes.support.helpers import GPU
from tests.kubernetes.support.lab import eventually
from tests.slurm.support import Commands

pytestmark = pytest.mark.without_webhook

IMAGE = "--container-image=image"


@pytest.fixture
def slurm(lab, tmp_path):
    return Commands(tmp_path / "bin", user_environment(lab) | {"MOORAGE_CONTEXT": "lab", "SECRET": "kept"}, tmp_path)


def test_sbatch_makes_a_job_that_the_other_commands_see(api, slurm):
    body = "#SBATCH -J sweep -t 90 --mem=1G --gres=gpu:2 -n2 -c2 -a 5-8%2 -p team\nsrun sh -c 'echo $SLURM_PROCID $A'"
    assert slurm.submit(body, IMAGE, "--hold", "--export=A=b") == 1
    spec = api.get("jobs", "moorage-1")["spec"]
    pod = spec["template"]["spec"]
    assert (spec["completions"], spec["parallelism"], pod["activeDeadlineSeconds"]) == (4, 2, 5400)
    assert pod["containers"][0]["resources"]["limits"] == {"cpu": "4", "memory": str(2**30), GPU: "2"}
    assert {"name": "A", "value": "b"} in pod["containers"][0]["env"]
    assert "SECRET" not in str(spec)
    listed = slurm("squeue", "-hu", getpass.getuser(), "-o", "%i %j %u %P %t %r")
    assert listed == "1_[5-8%2] sweep user1 team PD JobHeldUser\n"

    slurm("scontrol", "release", 1)
    eventually(lambda: len(api.list("pods", labelSelector="moorage.io/job-id=1")) == 2)
    assert "not possible on Kubernetes" in slurm.refusal("scancel", "1_5")
    slurm("scancel", "--me")
    assert slurm("sacct", "-nPo", "JobID,State") == "1_[5-8%2]|CANCELLED\n"


def test_what_a_job_cannot_express_is_refused_by_name(api, slurm):
    for option in "--signal=USR1", "--dependency=afterok:1", "--exclusive", "--export=ALL", "--nodes=2":
        message = slurm.refusal("sbatch", IMAGE, option, "--wrap=true")
        assert option.partition("=")[0] in message
        assert "Kubernetes" in message
    assert not api.list("jobs", labelSelector="moorage.io/job-id")
