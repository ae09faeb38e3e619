"""What a task inherits, and what it must not."""

import configparser
import resource
import sys

import psutil
import pytest

from tests.host.support.server import is_alive, pid_in, shell
from tests.support import PROJECT, eventually


def test_a_nested_job_takes_neither_its_parents_threads_nor_its_rank(box):
    inner = "echo $OMP_NUM_THREADS $MKL_NUM_THREADS ${RANK-none}"
    line = f"MKL_NUM_THREADS=3 {sys.executable} -m moorage run --cpus 4 sh -c '{inner}'"
    assert box.output(box.submit(line, cpus=2, gang=True, env=box.env)) == "4 3 none\n"


def test_a_job_has_its_submitters_limits(host):
    def lower():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 200))
        resource.setrlimit(resource.RLIMIT_STACK, (2**24, resource.getrlimit(resource.RLIMIT_STACK)[1]))

    assert host.cli("run", *shell("ulimit -Sn; ulimit -Hn; ulimit -s"), preexec_fn=lower).stdout == "100\n200\n16384\n"


def test_the_kernel_kills_a_job_without_a_memory_limit_first(box):
    jobs = [box.submit("cat /proc/self/oom_score_adj", memory=memory, cpus=8) for memory in (None, "64Mi")]
    unlimited, reserved = (int(box.output(job)) for job in jobs)
    assert (unlimited, reserved < 1000) == (1000, True)


@pytest.mark.parametrize("server_is_down", [False, True])
def test_a_task_does_not_outlive_its_supervisor_and_the_fork_server(server, server_is_down):
    job = server.start().submit(
        "(setsid sh -c 'echo $$ > escaped; exec sleep 600' &); echo $$ > main; exec env -i sleep 600"
    )
    pids = [pid_in(server.folder / name) for name in ("main", "escaped")]
    eventually(lambda: b'main_process":[' in (server.state / f"runs/{job}-0.1.json").read_bytes())
    supervisor = psutil.Process(pids[0]).parent()
    if server_is_down:
        server.kill()
    for process in supervisor.parent(), supervisor:
        process.kill()
    if server_is_down:
        server.start()
    assert server.client.wait(job).state == "lost"
    eventually(lambda: not any(map(is_alive, pids)))


def test_a_large_environment_reaches_every_task(box):
    environment = {f"BIG{number}": "x" * 100_000 for number in range(10)}
    assert box.output(box.submit("echo ${#BIG9}", env=environment, count=40, cpus=0.1)) == "100000\n" * 40


def test_the_unit_waits_for_the_fabric_manager_and_keeps_logind_from_removing_shared_memory():
    unit = configparser.ConfigParser(strict=False, interpolation=None)
    unit.read(PROJECT / "deploy/moorage.service")
    assert "nvidia-fabricmanager.service" in unit["Unit"]["After"].split()
    assert "RemoveIPC=no" in (PROJECT / "deploy/moorage.service").read_text()
