"""The script that a task's container runs, carried out by a real shell."""

import subprocess

import pytest

from moorage.cluster import launcher
from moorage.host.api.jobs import Job
from moorage.host.client.client import enqueue_call

AWKWARD = ["", "a b", "$(touch made) `touch made` $HOME", 'it\'s "so"\\', "*", "-n", "é\n;"]


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "FILES", str(tmp_path))

    def launch(words, position=0, retries="", disruptions="", **options):
        call = enqueue_call(words, options, is_local=False)
        for name, content in launcher.files_for(call).items():
            (tmp_path / name).write_bytes(content)
        job = Job(7, call.request.name or "name", "user1", "", call.request, 0)
        variables = {launcher.POSITION: str(position), launcher.RETRIES: retries, launcher.DISRUPTIONS: disruptions}
        command = ["/bin/sh", "-c", launcher.launcher_for(call, job)]
        environment = variables | {"PATH": "/usr/bin:/bin"}
        finished = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60)
        assert not (tmp_path / "made").exists()
        return finished

    return launch


def test_words_and_items_stay_text(launch):
    show = ["sh", "-c", 'printf "%s\\0" "$@"', "sh"]
    assert launch([*show, *AWKWARD]).stdout.split("\0")[:-1] == AWKWARD
    items = AWKWARD[1:-1]
    shown = [launch([*show, "<{}>{}"], position, each=items).stdout for position in range(len(items))]
    assert shown == [f"<{item}>{item}\0" for item in items]


def test_a_task_has_its_own_index_and_counts_both_kinds_of_restart(launch):
    show = ["sh", "-c", "echo $MOORAGE_TASK_INDEX $MOORAGE_RESTARTS $RANK"]
    assert launch(show, 2, "1", "2", indices=[4, 6, 8, 100]).stdout == "8 3\n"
    assert launch(show, 1, count=2, gang=True).stdout == "1 0 1\n"


def test_output_files_are_emptied_only_by_their_first_start(launch, tmp_path):
    options = {"name": "$(touch made)", "count": 5, "output": "logs/%x/%j-%3a%%a.out", "error": "errors"}
    say = ["sh", "-c", "echo out $MOORAGE_RESTARTS; echo error >&2"]
    for retries in "0", "0", "1":
        assert launch(say, 4, retries, **options).stdout == ""
    assert (tmp_path / "logs/$(touch made)/7-004%a.out").read_text() == "out 0\nout 1\n"
    assert (tmp_path / "errors").read_text() == "error\n" * 3


def test_a_missing_directory_or_program_fails_with_its_name(launch):
    assert "/absent" in launch(["true"], folder="/absent").stderr
    missing = launch(["absent"])
    assert (missing.returncode, "absent" in missing.stderr) == (127, True)
