"""squeue, sacct, scancel, scontrol, sinfo and sacctmgr."""

import getpass
import re
import sys


def test_an_array_is_listed_and_cancelled_by_task(slurm, box):
    job = slurm.submit("touch $SLURM_ARRAY_TASK_ID; exec sleep 100", "--array=0-9%1", "-Jsweep")
    slurm.until("0")
    slurm("scancel", f"{job}_[4-5]", 999_999)
    user, node = getpass.getuser()[:8], box.client.server_info().node
    assert re.sub(r"\d:\d\d", "0:00", slurm("squeue", "--me")).splitlines() == [
        "             JOBID PARTITION     NAME     USER ST       TIME  NODES NODELIST(REASON)",
        f"{f'{job}_[1-3,6-9%1]':>18}   default    sweep {user:>8} PD       0:00      1 (JobArrayTaskLimit)",
        f"{f'{job}_0':>18}   default    sweep {user:>8}  R       0:00      1 {node}",
    ]
    assert slurm("squeue", "-hr", "-tPD", "-S-i", "-O", "ArrayTaskID:0") == "9\n8\n7\n6\n3\n2\n1\n"
    assert "--user is empty" in slurm.refusal("scancel", "-u", "")
    slurm("scancel", "--name=sweep", "--state=PENDING")
    assert (box.job(job).running, box.job(job).cancelled) == (1, 9)
    slurm("scancel", job)
    box.client.wait(job)
    assert slurm("sacct", "-j", f"{job}_0,{job}_1", "-o", "JobID,State,ExitCode,NodeList", "--parsable2") == (
        f"JobID|State|ExitCode|NodeList\n{job}_0|CANCELLED|0:15|{node}\n{job}_1|CANCELLED|0:0|None assigned\n"
    )
    assert slurm("squeue", "-hj", job) == ""
    assert "Invalid job id specified" in slurm.refusal("squeue", "-j", 999_999)


def test_ends_have_slurms_states(slurm, box):
    jobs = [
        box.submit("sleep 100", time=0.1),
        box.submit("kill -SEGV $$"),
        box.submit(
            f"exec {sys.executable} -c 'import time; held = bytearray(b\".\") * 2**27; time.sleep(100)'", memory="50Mi"
        ),
    ]
    assert all(box.client.wait(job).ended for job in jobs)
    listed = slurm("sacct", "-X", "--noheader", "--format=state%20,exit", "--job", ",".join(map(str, jobs)))
    assert listed.split() == ["TIMEOUT", "0:15", "FAILED", "0:11", "OUT_OF_MEMORY", "0:9"]


def test_update(slurm, box):
    job = slurm.submit("true", "-H", "-t10", "-a0-3")
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=+5", "partition=b", "Nice=3", "ArrayTaskThrottle=2")
    request = box.job(job).request
    assert (request.time, box.job(job).queue, request.priority, request.max_running) == (900, "root.b", -3, 2)
    assert "numcpus" in slurm.refusal("scontrol", "update", "job", job, "NumCPUs=2")


def test_queues_are_partitions(slurm, box):
    assert sorted(slurm("sinfo", "-ho", "%P %t %c %G").splitlines()) == ["b idle 8 gpu:4", "default* idle 8 gpu:4"]
    assert sorted(slurm("sacctmgr", "-n", "-s", "list", "user", "ada", "format=account%256").split()) == [
        "b",
        "default",
    ]
    assert "MinJobAge               = 300 sec" in slurm("scontrol", "show", "config")


def test_a_job_that_requeues_itself_sees_that_succeed(slurm):
    body = '[ "$SLURM_RESTART_COUNT" ] || { trap : TERM; scontrol requeue $SLURM_JOB_ID; echo $?; }'
    job = slurm.submit(body, "--wait")
    assert slurm.text(f"slurm-{job}.out") == "0\n"
