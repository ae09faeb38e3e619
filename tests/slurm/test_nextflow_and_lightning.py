"""The calls of Nextflow's SlurmExecutor and of Lightning 2.6's SLURMEnvironment, as their source makes them."""

import getpass
import json
import sys

from tests.support import eventually

LAUNCHER = """#!/bin/bash
#SBATCH -J nf-align_(1)
#SBATCH -o {folder}/.command.log
#SBATCH --no-requeue
#SBATCH --signal B:USR2@30
#SBATCH -c 8
#SBATCH -t 01:00:00
#SBATCH --mem 4096M
#SBATCH -p default
trap 'echo 143 > .exitcode; exit 143' TERM INT USR2
echo started
sleep 100 & wait
"""

TRAINER = """
import json, os, pathlib, signal, subprocess, sys, time
names = "NTASKS PROCID LOCALID NODEID NTASKS_PER_NODE NNODES".split()
rank, checkpoint = os.environ["SLURM_PROCID"], pathlib.Path("checkpoint")
if checkpoint.exists():
    facts = [int(os.environ[f"SLURM_{name}"]) for name in (*names, "RESTART_COUNT")]
    facts += [len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")), os.environ["SLURM_NODELIST"]]
    pathlib.Path(f"resumed{rank}").write_text(json.dumps(facts))
    sys.exit()

def save_and_requeue(*_):
    if rank == "0":
        checkpoint.touch()
        # The test has shortened the limit, and the next start must not be signalled at once.
        subprocess.call(["scontrol", "update", f"JobId={os.environ['SLURM_ARRAY_JOB_ID']}", "TimeLimit=60"])
        subprocess.call(["scontrol", "requeue", "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format(**os.environ)])

signal.signal(signal.SIGUSR1, save_and_requeue)
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
pathlib.Path(f"ready{rank}").touch()
time.sleep(100)
"""


def test_a_nextflow_task_is_listed_and_is_not_started_again_after_a_preemption(slurm, box):
    (slurm.folder / ".command.run").write_text(LAUNCHER.format(folder=slurm.folder))
    first, second = (int(slurm("sbatch", ".command.run").removeprefix("Submitted batch job ")) for _ in range(2))

    def states(*options):
        listed = slurm("squeue", "--noheader", "-o", "%i %t", "-t", "all", *options)
        found = dict(line.split(" ") for line in listed.splitlines())
        return found[str(first)], found[str(second)]

    slurm.until(".command.log")
    eventually(lambda: slurm.text(".command.log") == "started\n")
    assert states("-p", "default", "-u", getpass.getuser()) == ("R", "PD")
    slurm("scancel", second)
    box.submit("true", queue="b")
    box.client.wait(first)
    assert states("--only-job-state") == ("PR", "CA")
    assert slurm.text(".exitcode") == "143\n"


def test_lightnings_ranks_see_all_gpus_and_resume_after_the_signal_before_the_time_limit(slurm, box):
    (slurm.folder / "train.py").write_text(TRAINER)
    options = "--ntasks-per-node=2", "--gres=gpu:2", "--signal=SIGUSR1@90", "--time=60", "--array=3"
    job = slurm.submit(f"srun {sys.executable} train.py", *options)
    slurm.until("ready0", "ready1")
    box.client.update(job, time=90.1)  # The signal is then due.
    assert box.client.wait(job).state == "completed"
    node = box.client.server_info().node.partition(".")[0]
    assert [json.loads(slurm.text(f"resumed{n}")) for n in (0, 1)] == [[2, n, n, 0, 2, 1, 1, 2, node] for n in (0, 1)]
