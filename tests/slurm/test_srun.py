"""Steps within a job, and srun as a job of its own."""

import sys

from tests.support import eventually

COUNT_SIGNALS = """
import os, pathlib, signal, time
seen = []
for number in signal.SIGUSR1, signal.SIGUSR2:
    signal.signal(number, lambda number, _: seen.append(signal.Signals(number).name))
pathlib.Path("ready").touch()
deadline = time.monotonic() + 100
while "SIGUSR2" not in seen and time.monotonic() < deadline:
    time.sleep(0.02)
print(*seen)
"""


def test_the_script_runs_once_and_srun_starts_the_tasks(slurm):
    body = """
    echo script $SLURM_NTASKS $OMP_NUM_THREADS
    echo input | srun -l -o task-%J-%t sh -c 'echo $(cat) $SLURM_PROCID $OMP_NUM_THREADS $CUDA_VISIBLE_DEVICES'
    srun --gpu-bind=none sh -c 'echo $SLURM_STEP_ID $CUDA_VISIBLE_DEVICES; exit $((SLURM_PROCID + 4))' 2>/dev/null
    echo $?
    srun -n5 true
    exit 0
    """
    job = slurm.submit(body, "-W", "-n2", "-c2", "--gpus-per-task=1")
    script, first, second, status, refusal = slurm.text(f"slurm-{job}.out").splitlines()
    gpus = first.removeprefix("1 ").split(",")
    assert (script, len(gpus), second, status) == ("script 2 4", 2, first, "5")
    assert [slurm.text(f"task-{job}.0-{n}") for n in (0, 1)] == [f"{n}: input {n} 2 {gpus[n]}\n" for n in (0, 1)]
    assert "it needs 5 CPUs, and the job has 4" in refusal


def test_steps_side_by_side_get_different_gpus_and_wait_for_free_ones(slurm, box):
    task = "mkdir gpu$CUDA_VISIBLE_DEVICES && until [ -e go ]; do sleep 0.02; done && rmdir gpu$CUDA_VISIBLE_DEVICES"
    job = slurm.submit(f"for n in 1 2 3; do srun -n1 -G1 sh -c '{task} && echo done' & done; wait", "-n3", "-G2")
    slurm.until(f"slurm-{job}.out")
    eventually(lambda: len(list(slurm.folder.glob("gpu*"))) == 2 and "waiting" in slurm.text(f"slurm-{job}.out"))
    (slurm.folder / "go").touch()
    box.client.wait(job)
    assert slurm.text(f"slurm-{job}.out").splitlines()[1:] == ["done"] * 3


def test_a_signal_reaches_the_step_once_and_the_script_only_with_batch(slurm, box):
    (slurm.folder / "count.py").write_text(COUNT_SIGNALS)
    job = slurm.submit(f"trap 'echo script; kill -USR2 $!' USR2; srun {sys.executable} count.py & wait; wait")
    slurm.until("ready")
    slurm("scancel", job, "--signal", "SIGUSR1")
    slurm("scancel", "-b", "-sUSR2", job)
    box.client.wait(job)
    assert slurm.text(f"slurm-{job}.out") == "script\nSIGUSR1 SIGUSR2\n"


def test_a_step_ends_at_its_time_limit_or_at_the_first_failure(slurm):
    body = "srun -t0:01 sleep 100 & srun --overlap -K -n2 sh -c '[ $SLURM_PROCID = 0 ] || exec sleep 100; exit 1'"
    job = slurm.submit(f"{body}; echo $? >status; wait $!; echo $? >>status", "-W", "-n2")
    assert slurm.text("status") == "143\n143\n", slurm.text(f"slurm-{job}.out")


def test_outside_a_job_it_is_one(slurm, box):
    done = slurm.run("srun", "-n2", "-l", "--mem=100", "sh", "-c", "read word; echo $word; exit 7", input="hello\n")
    assert (done.returncode, sorted(done.stdout.splitlines())) == (7, ["0: hello", "1: hello"])
    job = box.client.jobs().jobs[-1]
    assert (job.name, job.request.cpus, job.request.memory) == ("sh", 2, 100 * 2**20)
