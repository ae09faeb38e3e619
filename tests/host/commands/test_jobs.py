import json
import os
import signal
import subprocess

import pytest

from moorage.model.errors import MoorageError
from tests.host.support.server import is_alive, pid_in, shell
from tests.support import eventually


def test_run_is_like_running_it_here(host, tmp_path):
    line = 'cat; pwd; echo "$GREETING"; umask; echo trouble >&2; exit 7'
    done = host.cli("run", *shell(line), input="typed\n", cwd=tmp_path, env=host.env | {"GREETING": "hi"}, umask=0o027)
    assert (done.stdout, done.stderr, done.returncode) == (f"typed\n{tmp_path}\nhi\n0027\n", "trouble\n", 7)


def test_submit_prints_only_the_id_and_wait_exits_with_the_status(host):
    submitted = host.cli("submit", "--name", "greeter", "--", *shell("echo out; echo err >&2; exit 3"))
    job = int(submitted.stdout)
    assert (submitted.stdout, submitted.stderr) == (f"{job}\n", "")
    assert host.cli("wait", job).returncode == 3
    assert host.cli("logs", job).stdout == "out\nerr\n"
    assert "failed with status 3" in host.cli("why", job).stdout
    shown = json.loads(host.cli("jobs", job, "--json").stdout)
    assert (shown["name"], shown["command"][0], shown["tasks"][0]["exit_status"]) == ("greeter", "sh", 3)


def test_the_python_client_runs_on_the_callers_streams_and_keeps_no_log(host, capfd):
    job = host.client.run(shell("echo direct; exit 2"), memory="64Mi", time="1m")
    assert (job.exit_status, capfd.readouterr().out) == (2, "direct\n")
    with pytest.raises(MoorageError, match="has no log"):
        host.log(job.id)


def test_words_and_environments_need_not_be_text(host):
    odd = os.fsdecode(b"\xff\n'$x")
    job = host.client.submit([*shell('printf %s%s "$0" "$ODD"'), odd], env={"ODD": odd}).id
    assert b"".join(host.client.logs(job, follow=True)) == b"\xff\n'$x" * 2


def test_a_job_inherits_no_descriptor_and_no_ignored_signal(host):
    job = host.submit("ls /proc/$$/fd; exec grep -E 'Sig(Ign|Blk)' /proc/self/status")
    assert host.output(job).split() == ["0", "1", "2", "SigBlk:", "0" * 16, "SigIgn:", "0" * 16]


def test_a_signal_becomes_the_status_that_a_shell_would_give(host):
    assert host.client.wait(host.submit("kill -KILL $$")).exit_status == 128 + signal.SIGKILL


def test_logs_follows_from_before_the_start_to_the_end(box):
    box.hold("first", cpus=8)
    os.mkfifo(box.folder / "second")
    job = box.submit("echo one; read _ < second; echo two")
    with box.spawn("logs", "-f", job, stdout=subprocess.PIPE, text=True) as follower:
        box.open("first")
        assert follower.stdout.readline() == "one\n"
        box.open("second")
        assert follower.stdout.read() == "two\n"


def test_array_tasks_know_their_index_and_fail_alone(box):
    job = box.submit("echo $MOORAGE_TASK_INDEX/$MOORAGE_TASK_COUNT; [ $MOORAGE_TASK_INDEX != 3 ] || exit 9", count=12)
    ended = box.client.wait(job)
    assert (ended.state, ended.exit_status, ended.completed, ended.failed) == ("failed", 9, 11, 1)
    assert box.log(job).split() == [f"{index}/12" for index in range(12)]
    assert box.log(job, task=5) == "5/12\n"


def test_a_gang_starts_whole_and_falls_with_its_first_member(box):
    box.hold("blocker", gpus=1)
    gang = box.submit("[ $MOORAGE_TASK_INDEX = 2 ] && exit 5; sleep 600", gpus=1, count=4, gang=True)
    assert box.client.why(gang).explanation.waiting == 4
    box.open("blocker")
    assert box.client.wait(gang).exit_status == 5
    assert [task.state for task in box.client.job(gang).tasks] == ["cancelled", "cancelled", "failed", "cancelled"]


def test_a_job_follows_another_only_if_that_completes(box):
    good, bad = box.hold("good"), box.hold("bad", status=1)
    follower = box.submit("true", after=[good])
    doomed = box.submit("true", after=[good, bad])
    also_doomed = box.submit("true", after=[doomed])
    assert f"follows job {good}" in box.cli("why", follower).stdout
    box.open("bad")
    assert f"job {doomed}" in box.client.wait(also_doomed).reason
    assert [box.job(job).state for job in (follower, doomed, also_doomed)] == ["waiting", "cancelled", "cancelled"]
    box.open("good")
    assert box.client.wait(follower).state == "completed"
    late = box.job(box.submit("true", after=[bad]))
    assert (late.state, late.reason) == ("cancelled", f"it was to follow job {bad}, which ended as failed")


def test_cancel_drops_what_waits_and_stops_what_runs(box):
    job = box.submit("sleep 600", count=20)
    eventually(lambda: box.job(job).running == 8)
    assert box.cli("cancel", job).returncode == 0
    assert (box.client.wait(job).state, len(box.client.job(job).tasks)) == ("cancelled", 8)
    assert not any(queue.used or queue.waiting_tasks for queue in box.client.queues())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_job_ends_with_its_run(host, tmp_path, number):
    with host.spawn("run", *shell(f"echo $$ > {tmp_path}/pid; exec sleep 600"), stderr=subprocess.DEVNULL) as run:
        pid = pid_in(tmp_path / "pid")
        run.send_signal(number)
        assert run.wait() == (130 if number == signal.SIGINT else -number)
    assert host.client.wait(host.client.jobs().jobs[-1].id).state == "cancelled"
    assert not is_alive(pid)


def test_run_says_why_it_waits(box):
    box.hold("gpus", gpus=4)
    with box.spawn("run", "--gpus", 1, "true", stderr=subprocess.PIPE, text=True) as run:
        assert "gpu" in run.stderr.readline().lower()
        box.open("gpus")
        assert run.wait() == 0


@pytest.mark.parametrize(
    ("words", "error_text"),
    [
        (["run", "--gpus", 5, "true"], "can never start"),
        (["submit", "--count", 3, "--cpus", 3, "--gang", "true"], "can never start"),
        (["submit", "--memory", "1Ei", "--after", 1, "true"], "can never start"),
        (["submit", "--gpu-memory", "81G", "true"], "can never start"),
        (["run", "no-such-program"], "no such program"),
        (["submit", "--chdir", "absent", "true"], "absent: there is no such directory"),
        (["submit", "--after", 999_999, "true"], "there is no job 999999"),
        (["wait", 999_999], "there is no job 999999"),
        (["why", "first"], "not a job id"),
    ],
)
def test_what_cannot_work_is_refused_at_once(box, words, error_text):
    before = len(box.client.jobs().jobs)
    refused = box.cli(*words)
    assert refused.returncode
    assert error_text in refused.stderr
    assert (refused.stdout, len(box.client.jobs().jobs)) == ("", before)


def test_a_folder_that_goes_while_the_job_waits_is_named(box, tmp_path):
    box.hold("all", cpus=8)
    job = box.client.submit(["true"], folder=tmp_path).id
    tmp_path.rmdir()
    box.open("all")
    assert "cannot enter the job's directory" in box.client.wait(job).reason


def test_a_misspelt_queue_is_mentioned(host):
    assert "in root.default, not in defualt" in host.cli("submit", "--queue", "defualt", "true").stderr


def test_listings_keep_names_from_the_terminal_and_say_what_they_leave_out(box):
    box.client.wait(box.submit("true"))
    job = box.hold("listed", name="\x1b[2Jwiped", gpus=0.25, memory="1Gi")
    box.until(job, "running")
    listed = box.cli("jobs", "--limit", 1)
    assert "\\x1b[2Jwiped" in listed.stdout
    assert "1 CPU, 1Gi memory, 0.25 GPU" in listed.stdout
    assert "more are on record" in listed.stderr
    assert [
        j["id"] for j in json.loads(box.cli("jobs", "--json", "--state", "running", "--queue", "Default").stdout)
    ] == [job]


def test_the_read_commands_work_against_a_remote_server(box, tmp_path):
    box.hold("remote", gpus=4)
    job = box.submit("true", gpus=2)
    elsewhere = box.env | {"MOORAGE_SERVER": box.url, "MOORAGE_STATE_DIR": str(tmp_path / "unused")}
    assert box.cli("queues", env=elsewhere).stdout == box.cli("queues").stdout
    assert box.cli("why", job, env=elsewhere).stdout.splitlines()[0] == box.cli("why", job).stdout.splitlines()[0]
    waiting = json.loads(box.cli("jobs", "--state", "waiting", "--json", env=elsewhere).stdout)
    assert [view["id"] for view in waiting] == [str(job)]
    assert not (tmp_path / "unused").exists()


def test_a_dry_run_says_where_and_when_and_queues_nothing(box):
    assert "Would start now in root.default" in box.cli("run", "--dry-run", "--gpus", 1, "true").stdout
    last = box.hold("limited", gpus=4, time="1h")
    box.until(last, "running")
    job_event = box.client.dry_run(gpus=1)
    assert job_event.start.at == pytest.approx(box.job(last).started + 3600, abs=1)
    assert box.client.jobs().jobs[-1].id == last


def test_the_shell_completes_job_ids(host):
    job = host.hold("completed-by-shell")
    asking = {"_MOORAGE_COMPLETE": "bash_complete", "COMP_WORDS": "moorage cancel ", "COMP_CWORD": "2"}
    assert f"plain,{job}" in host.cli(env=host.env | asking).stdout.split()


def test_a_misspelt_command_and_a_wrong_path_are_told_plainly(host):
    assert "Did you mean 'simulate'?" in host.cli("simulat").stderr
    assert host.cli("config", "check", "none.yaml").stderr == "Error: none.yaml: No such file or directory\n"


def test_ctrl_c_is_not_mistaken_for_a_failed_job(host):
    job = host.submit("echo up; exec sleep 600")
    with host.spawn("logs", "--follow", job, stdout=subprocess.PIPE) as follower:
        assert follower.stdout.readline() == b"up\n"
        follower.send_signal(signal.SIGINT)
        assert follower.wait() == 130


def test_an_id_from_another_server_cancels_nothing_here(host):
    job = host.submit("exec sleep 600")
    refused = host.cli("cancel", job, env=host.env | {"MOORAGE_SERVER": host.url})
    assert (refused.returncode, "unset it" in refused.stderr, host.job(job).ended) == (1, True, None)
