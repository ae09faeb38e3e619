import fcntl
import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from moorage.host.supervisor.cgroups import SERVER_GROUP, TaskCgroup, claim_subtree, own_cgroup
from tests.host.support.server import is_alive, pid_in, shell
from tests.support import eventually, require

ESCAPE = "(setsid sh -c 'trap \"\" TERM; echo $$ > {0}; exec sleep 600' &); until [ -s {0} ]; do sleep 0.01; done"
HOG = "import os, time; held = b'x' * (100 << 20); {}; time.sleep({})"


def test_tasks_are_pinned_to_cpus_of_their_own(host):
    require(len(os.sched_getaffinity(0)) > 1, "two CPUs")
    job = host.submit("grep Cpus_allowed_list /proc/self/status", count=2, gang=True)
    pinned = [int(line.split()[1]) for line in host.output(job).splitlines()]
    assert pinned == [task.cpus[0] for task in host.client.job(job).tasks]
    assert len(set(pinned)) == 2


def test_a_fraction_of_a_cpu_stays_off_those_that_are_taken(host):
    require(len(os.sched_getaffinity(0)) > 1, "two CPUs")
    holder = host.hold("pinned")
    job = host.client.submit([sys.executable, "-c", "import os; print(*os.sched_getaffinity(0))"], cpus=0.5).id
    assert set(map(int, host.output(job).split())) == os.sched_getaffinity(0) - {*host.client.job(holder).tasks[0].cpus}


def test_a_task_prefers_the_memory_beside_its_cpus(host):
    require(Path("/proc/self/numa_maps").exists(), "a kernel with NUMA")
    job = host.submit("head -1 /proc/self/numa_maps")
    assert host.output(job).split()[1] == f"prefer:{host.client.job(job).tasks[0].numa[0]}"


def test_a_task_sees_only_its_gpus_and_gets_threads_to_match(box):
    line = 'echo "[${CUDA_VISIBLE_DEVICES-unset}] $OMP_NUM_THREADS $MKL_NUM_THREADS"'
    inherited = {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "OMP_NUM_THREADS": "64", "MKL_NUM_THREADS": "1"}
    assert box.output(box.submit(line, env=inherited, cpus=3)) == "[] 3 1\n"
    one_socket = {f"[{first},{first + 1}] 2 2\n" for first in (0, 2)}
    assert box.output(box.submit(line, env={}, gpus=2, cpus=2, aligned=True)) in one_socket


def test_shares_fill_one_gpu(box):
    assert len(set(box.output(box.submit("echo $CUDA_VISIBLE_DEVICES", gpus=0.25, count=4, gang=True)).split())) == 1


def test_no_descendant_outlives_its_job(host, tmp_path):
    assert host.client.wait(host.submit(ESCAPE.format(tmp_path / "pid"))).state == "completed"
    assert not is_alive(pid_in(tmp_path / "pid"))


def test_a_tee_behind_the_command_gets_to_finish(host):
    assert host.output(host.client.submit(["bash", "-c", "exec > >(cat); echo last words"]).id) == "last words\n"


def test_killing_the_supervisor_loses_the_job_and_leaves_nothing(host, tmp_path):
    job = host.submit(f"{ESCAPE.format(tmp_path / 'pid')}; kill -KILL $PPID; sleep 600")
    assert host.client.wait(job).state == "lost"
    eventually(lambda: not is_alive(pid_in(tmp_path / "pid")))


def test_killing_the_fork_server_harms_no_job(server):
    job = server.start().hold("gate", status=6)
    (fork_server,) = psutil.Process(server.process.pid).children()
    eventually(lambda: len(fork_server.children(recursive=True)) == 2)
    fork_server.kill()
    server.open("gate")
    assert [server.client.wait(each).exit_status for each in (job, server.submit("true"))] == [6, 0]


def test_a_supervisor_takes_quick_tasks_in_turn_and_passes_nothing_from_one_to_the_next(server):
    require(len(os.sched_getaffinity(0)) > 1, "two CPUs")
    server.prefix = ["nohup"]
    files = "$(ls /proc/self/fd | wc -l) $(ls /proc/$PPID/fd | wc -l)"
    line = f"unset OMP_NUM_THREADS; echo $PPID {files} $(nproc) $(grep ^SigIgn /proc/self/status)"
    job = server.start().submit(line, count=60)
    shared = server.submit("unset OMP_NUM_THREADS; nproc; head -1 /proc/self/numa_maps", cpus=0.5, after=[job])
    rows = [line.split() for line in server.output(job).splitlines()]
    assert len({row[0] for row in rows}) < 30
    assert {(row[1], row[3], int(row[5], 16) & 0x7FFFFFFF) for row in rows} == {("4", "1", 0)}
    assert max(int(row[2]) for row in rows) < 20
    assert int(server.output(shared).split()[0]) == len(os.sched_getaffinity(0))
    assert "prefer" not in server.log(shared)
    eventually(lambda: len(psutil.Process(server.process.pid).children(recursive=True)) == 1)


def test_a_start_that_hangs_can_be_cancelled_and_timed_out(box, tmp_path):
    """A lease makes the kernel hold up whoever opens the program, as a file server that is down would."""
    program = shutil.copy("/bin/true", tmp_path)
    before = signal.signal(signal.SIGIO, signal.SIG_IGN)
    try:
        with Path(program).open() as file:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            cancelled, timed = box.client.submit([program]).id, box.client.submit([program], time=0.5).id
            assert box.client.wait(timed).state == "timed-out"
            box.client.cancel(cancelled)
            assert box.client.wait(cancelled).state == "cancelled"
            assert fcntl.fcntl(file, fcntl.F_GETLEASE) == fcntl.F_RDLCK
            assert " BREAKING " in Path("/proc/locks").read_text()
    finally:
        signal.signal(signal.SIGIO, before)


def test_a_time_limit_sends_sigterm_and_then_sigkill(host):
    job = host.submit("trap 'echo warned' TERM; while :; do sleep 0.05; done 2> /dev/null", time=1)
    ended = host.client.wait(job)
    assert (ended.state, ended.exit_status, host.log(job)) == ("timed-out", 124, "warned\n")


def test_a_task_over_its_memory_is_killed(host):
    ended = host.client.wait(host.client.submit([sys.executable, "-c", HOG.format("pass", 600)], memory="50Mi").id)
    assert (ended.exit_status, ended.reason) == (137, "it used more than its 50Mi of memory")


def test_pages_that_forked_workers_share_count_once(host):
    job = host.client.submit([sys.executable, "-c", HOG.format("os.fork(); os.fork()", 0.7)], memory="200Mi").id
    assert host.client.wait(job).state == "completed"


def test_topology_says_which_confinement_is_in_force(host):
    assert "memory is watched, and a supervisor" in " ".join(host.cli("topology").stdout.split())


def test_a_delegated_cgroup_holds_each_task_and_is_cleaned_up(server):
    own = own_cgroup()
    require(own and os.access(own, os.W_OK), "a writable cgroup v2")
    subtree = own / f"moorage-test-{os.getpid()}"
    subtree.mkdir()
    try:
        server.prefix = [*shell(f'echo 0 > {subtree}/cgroup.procs && exec "$@"'), "sh"]
        assert "cgroup v2" in server.start().client.server_info().confinement.partition("(")[0]
        job = server.submit(f"{ESCAPE.format('pid')}; grep ^0:: /proc/$(cat pid)/cgroup")
        assert server.output(job).endswith(f"/{subtree.name}/task-{job}-0.1\n")
        assert not is_alive(pid_in(server.folder / "pid"))
        assert [path.name for path in subtree.iterdir() if path.is_dir()] == [SERVER_GROUP]
    finally:
        server.kill_everything()
        for group in [*filter(Path.is_dir, subtree.iterdir()), subtree]:
            group.rmdir()


def folder_like_a_cgroup(path, **files):
    path.mkdir(exist_ok=True)
    for name, content in files.items():
        (path / name.replace("_", ".", 1 + name.count("memory"))).write_text(content)
    return path


def test_the_kernel_gets_the_limits_where_it_has_the_controllers(tmp_path):
    events = "oom 1\noom_kill 2\n"
    folder = folder_like_a_cgroup(tmp_path, memory_max="max", memory_swap_max="", cpuset_cpus="", memory_events=events)
    assert TaskCgroup(folder).create(2**30, (2, 3))
    written = [(folder / name).read_text() for name in ("memory.max", "memory.swap.max", "cpuset.cpus")]
    assert written == [str(2**30), "0", "2,3"]
    assert TaskCgroup(folder).ran_out_of_memory()


@pytest.mark.parametrize(
    ("own", "company", "claimed"),
    [
        (f"moorage.service/{SERVER_GROUP}", "1", True),
        ("run.scope", "", True),
        ("session.scope", "1", False),
        ("moorage.service", "", False),
    ],
)
def test_only_a_cgroup_of_the_servers_own_is_claimed(tmp_path, own, company, claimed):
    unit = tmp_path / own.partition("/")[0]
    folder_like_a_cgroup(unit, cgroup_controllers="cpu memory", cgroup_procs=f"{os.getpid()}\n{company}")
    assert claim_subtree(tmp_path / own) == (unit if claimed else None)
    assert not claimed or (unit / "cgroup.subtree_control").read_text() == "+memory"
