"""`--each`, throttles, retries, and addressing single tasks."""

import pytest

from moorage.model.errors import MoorageError
from tests.host.support.server import shell
from tests.support import eventually


def states(server, job):
    return {task.index: task.state for task in server.client.job(job).tasks}


def test_each_line_becomes_a_task_and_stays_text(box, tmp_path):
    lines = ["a b", "$(touch owned); 'x'", "{} *", "-n"]
    (tmp_path / "lines").write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(lines).encode())
    job = int(box.cli("submit", "--each", tmp_path / "lines", "printf", "%s\n", "<{}>").stdout)
    assert box.output(job).splitlines() == [f"<{line}>" for line in lines]
    assert box.cli("logs", f"{job}_1").stdout == f"<{lines[1]}>\n"


def test_a_throttled_sweep_keeps_its_throttle_its_lines_and_its_held_task_across_a_crash(server):
    line = "mkdir slot || echo overlap; echo $MOORAGE_TASK_ITEM; sleep 0.02; rmdir slot"
    job = server.start(cpus=8).submit(line, each=list("abcdefghijkl"), max_running=1, hold=True)
    server.client.hold(job, [11])
    server.client.cancel(job, [10])
    server.restart()
    assert "on hold" in server.cli("why", job).stdout
    server.client.release(job)
    server.client.hold(job, [11])
    eventually(lambda: server.job(job).completed > 2)
    server.restart()
    eventually(lambda: server.job(job).completed == 10)
    assert f"Task {job}-11 waits. It is on hold" in server.cli("why", f"{job}-11").stdout
    server.client.release(job, [11])
    assert server.output(job).split() == list("abcdefghijl")
    assert (server.job(job).state, server.job(job).reason) == ("cancelled", "task 10: root asked for it to stop")


def test_a_task_is_retried_so_many_times(box):
    job = box.submit("echo $MOORAGE_RESTARTS; [ $MOORAGE_RESTARTS = $MOORAGE_TASK_INDEX ]", count=4, retries=2)
    ended = box.client.wait(job)
    assert (ended.completed, ended.failed, ended.reason) == (3, 1, "task 3: it exited with status 1")
    assert [task.starts for task in box.client.job(job).tasks] == [1, 2, 3, 3]


def test_only_the_failed_tasks_run_again_and_a_follower_then_starts(box, tmp_path):
    job = box.submit(
        f"echo $MOORAGE_RESTARTS; [ -e {tmp_path}/fixed ] || [ $MOORAGE_TASK_INDEX = 5 ]", indices=[3, 5, 90]
    )
    follower = box.submit("true", after=[job])
    assert [box.client.wait(each).state for each in (job, follower)] == ["failed", "cancelled"]
    assert [box.cli("wait", f"{job}-{index}").returncode for index in (3, 5)] == [1, 0]
    (tmp_path / "fixed").touch()
    assert box.cli("requeue", "--failed", job, follower).returncode == 0
    assert [box.client.wait(each).state for each in (job, follower)] == ["completed", "completed"]
    assert box.log(job).split() == ["0", "1", "0", "0", "1"]
    with pytest.raises(MoorageError, match="no failed task"):
        box.client.requeue(job, failed=True)


def test_single_tasks_are_cancelled_and_requeued_while_the_others_run(box):
    job = box.submit("echo $MOORAGE_RESTARTS; exec sleep 600", count=4, cpus=4)
    eventually(lambda: box.log(job) == "0\n0\n")
    assert box.cli("cancel", f"{job}-0", f"{job}_2").returncode == 0
    box.client.requeue(job, [1])
    eventually(lambda: box.log(job, task=1) == "0\n1\n" and box.log(job, task=3))
    assert states(box, job) == {0: "cancelled", 1: "running", 2: "cancelled", 3: "running"}
    assert "has no task 4; its last is 3" in box.cli("cancel", f"{job}-4").stderr


def test_one_task_of_a_cancelled_array_can_run_alone(box):
    job = box.submit("echo $MOORAGE_TASK_INDEX", count=3, hold=True)
    box.client.cancel(job)
    box.client.requeue(job, [1])
    assert (box.output(job), states(box, job)) == ("1\n", {0: "cancelled", 1: "completed", 2: "cancelled"})


def test_chosen_indices_survive_a_crash(server):
    indices = [1, 2, 3, 10, 20, 30, 31]
    job = server.start(cpus=2).submit("echo $MOORAGE_TASK_INDEX; sleep 0.05", indices=indices, cpus=2)
    server.client.wait(job, 2)
    server.restart()
    assert list(map(int, server.output(job).split())) == indices


def test_a_listing_can_be_narrowed_and_can_have_tasks(box):
    old, array = box.submit("true", name="listed"), box.submit("true", count=2, name="listed", tags={"a": "b"})
    since = max(box.client.wait(job).ended for job in (old, array)) + 0.001
    held = box.client.submit(shell("true"), name="listed", hold=True).id

    def ids(**filters):
        return [job.id for job in box.client.jobs(**filters).jobs]

    assert (ids(name="listed"), ids(name="listed", since=since), ids(unfinished=True)) == (
        [old, array, held],
        [held],
        [held],
    )
    listing = box.client.jobs(ids=[old, array, 999_999], tasks=True)
    assert ({job: len(tasks) for job, tasks in listing.tasks.items()}, listing.jobs[1].request.tags) == (
        {array: 2},
        {"a": "b"},
    )
