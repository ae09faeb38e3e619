import json

from tests.config.support.builders import text_of
from tests.support import moorage


def run_check(directory, text, *options):
    (directory / "queues.yaml").write_text(text)
    return moorage("config", "check", "queues.yaml", *options, cwd=directory)


def test_warnings_leave_a_file_valid(tmp_path):
    run = run_check(tmp_path, text_of(root="properties: {colour: red}"))
    assert run.returncode == 0
    assert run.stdout.splitlines() == [
        "queues.yaml:1: warning: queue root: unknown property `colour` has no effect",
        "queues.yaml: valid, 1 warning",
    ]


def test_errors_exit_with_1_and_cannot_drive_the_terminal(tmp_path):
    run = run_check(tmp_path, text_of(r'{name: "\e[2J"}, {name: b, parnet: true}'))
    assert run.returncode == 1
    assert r"`\x1b[2J` is not a queue name" in run.stdout
    assert run.stdout.endswith("did you mean `parent`?\nqueues.yaml: not valid, 2 errors\n")


def test_json(tmp_path):
    run = run_check(tmp_path, "\n" + text_of("{name: a, parent: 2}"), "--json")
    problem = {"line": 2, "queue": "root.a", "message": "`parent` must be true or false", "severity": "error"}
    assert (run.returncode, json.loads(run.stdout)) == (1, {"valid": False, "problems": [problem]})


def test_a_missing_file_is_an_error_without_a_traceback(tmp_path):
    run = moorage("config", "check", tmp_path / "absent.yaml")
    assert run.returncode == 1
    assert "absent.yaml" in run.stderr
    assert "Traceback" not in run.stderr
