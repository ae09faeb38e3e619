"""Stored scripts, `#SBATCH` lines, output files and the command at a job's end."""

import sys
from pathlib import Path

import pytest

from tests.support import eventually


def test_a_script_is_copied_and_its_copy_goes_with_its_task(box, tmp_path):
    script = tmp_path / "work.py"
    script.write_bytes(f"#!{sys.executable} -S\r\nimport sys\r\nprint(*sys.argv)\r\n".encode())
    job = int(box.cli("submit", "--hold", "--script", script, "one", "--two").stdout)
    script.write_text("edited")
    box.client.release(job)
    copy, *arguments = box.output(job).split()
    assert (Path(copy).name, arguments, box.job(job).name) == ("work.py", ["one", "--two"], "work.py")
    assert not Path(copy).parent.exists()


@pytest.mark.parametrize("words", [["bash"], ["--script", "-"]])
def test_a_script_on_standard_input_runs(box, words):
    job = int(box.cli("submit", *words, input="echo from stdin\nexit 3\n").stdout)
    assert (box.output(job), box.job(job).exit_status) == ("from stdin\n", 3)


def test_a_shell_with_nothing_to_run_is_refused(box):
    assert "would run nothing" in box.cli("submit", "bash", input="").stderr


def test_sbatch_lines_are_refused_unless_they_are_waived(box):
    (box.folder / "slurm.sh").write_text("#!/bin/sh\n\n#SBATCH --gres=gpu:1\necho ran\n")
    refused = box.cli("submit", "sh", "slurm.sh")
    assert (refused.returncode, "slurm.sh, line 3: `#SBATCH --gres=gpu:1`" in refused.stderr) == (1, True)
    assert box.cli("run", "--ignore-sbatch", "--script", "slurm.sh").stdout == "ran\n"


def test_output_goes_to_files_which_only_a_first_start_empties(box, tmp_path):
    (tmp_path / ".._x.err").write_text("old\n")
    line = "echo out $MOORAGE_RESTARTS; echo err >&2"
    job = box.submit(line, name="../x", indices=[7], output=tmp_path / "%j/%3a-100%%.out", error=tmp_path / "%x.err")
    box.client.wait(job)
    box.client.requeue(job)
    assert box.output(job) == (tmp_path / f"{job}/007-100%.out").read_text() == "out 0\nout 1\n"
    assert (tmp_path / ".._x.err").read_text() == "err\nerr\n"


def test_tasks_that_share_an_output_file_lose_no_line_and_it_is_shown_once(box, tmp_path):
    job = box.submit("echo $MOORAGE_TASK_INDEX", count=12, output=tmp_path / "all")
    assert sorted(map(int, box.output(job).split())) == list(range(12))


def test_an_output_file_that_cannot_be_made_fails_the_job_with_the_cause(box):
    job = box.submit("true", output="/dev/null/file")
    assert "cannot write the file of --output" in box.output(job)
    assert box.job(job).state == "failed"


@pytest.mark.parametrize(("lines", "last"), [(0, []), (2, [99_999, 100_000]), (20_000, range(80_001, 100_001))])
def test_tail_gives_the_last_lines(box, lines, last):
    job = box.submit("seq 100000")
    assert box.output(job, tail=lines) == "".join(f"{number}\n" for number in last)


def test_tail_of_a_short_log_without_a_final_newline(box):
    job = box.submit("printf 'a\\n\\nb'")
    assert [box.output(job, tail=lines) for lines in (1, 2, 3, 9)] == ["b", "\nb", "a\n\nb", "a\n\nb"]
    assert box.cli("logs", "--tail", 1, "-f", job).stdout == "b"


def test_the_command_at_the_end_runs_once_however_the_job_ends_and_with_no_free_cpu(server):
    on_end = (
        "echo $MOORAGE_JOB_ID $MOORAGE_JOB_STATE $MOORAGE_EXIT_STATUS >> ended; until [ -e go ]; do sleep 0.05; done"
    )
    server.start(cpus=2).hold("gate")
    fails = server.hold("second", status=3, on_end=on_end)
    waiting = [server.submit("true", cpus=2, on_end=on_end) for _ in range(5)]
    for job in waiting:
        server.client.cancel(job)
    ended = server.folder / "ended"
    eventually(lambda: ended.exists() and len(ended.read_text().splitlines()) == 4)
    server.kill()
    server.open("second")
    server.start()
    (server.folder / "go").touch()
    eventually(lambda: len(ended.read_text().splitlines()) >= 6 and not list(server.state.glob("runs/*-end*")))
    assert sorted(ended.read_text().splitlines()) == [f"{fails} failed 3", *(f"{job} cancelled 143" for job in waiting)]
