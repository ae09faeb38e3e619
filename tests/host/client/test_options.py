import pytest

from moorage.host.api.jobs import MAX_DEPENDENCIES, MAX_TASKS, Request
from moorage.host.client.command import command_for, items_for, split_at_standard_input
from moorage.host.client.options import request_for
from moorage.model.errors import MoorageError


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        (90, 90),
        ("90s", 90),
        ("1h30m", 5400),
        ("1H 30min", 5400),
        ("1.5h", 5400),
        ("2d", 172_800),
        ("1-01:00:05", 90_005),
    ],
)
def test_a_time_limit_is_read_as_people_write_it(written, seconds):
    assert request_for(time=written).time == seconds


def test_quantities_are_read_as_in_the_configuration():
    assert request_for(cpus="500m", memory="1.5Gi", gpus="0.25") == Request(0.5, 3 * 2**29, 0.25)


@pytest.mark.parametrize(
    ("options", "error_text"),
    [
        ({"time": "10:00"}, "--time: `10:00` is not a length of time"),
        ({"time": "0"}, "--time"),
        ({"memory": "4000"}, "--memory: `4000` is only 4000 bytes"),
        ({"memory": "4GB"}, "did you mean `Gi`"),
        ({"gpu_memory": "9" * 30}, "--gpu-memory: .* too large"),
        ({"gpus": "1.5"}, "whole GPUs, or for a share"),
        ({"gpus": 1, "gpu_memory": "1Gi"}, "keep one of them"),
        ({"cpus": 0}, "--cpus"),
        ({"cpus": -1}, "--cpus"),
        ({"priority": 2**31}, "--priority"),
        ({"count": MAX_TASKS + 1}, "--count"),
        ({"after": [1] * (MAX_DEPENDENCIES + 1)}, "--after"),
        ({"name": "n" * 2000}, "--name"),
        ({"gpu": 1}, "unknown field `gpu`"),
        ({"signal": "USR3@60"}, "--signal: `USR3` is not a signal"),
        ({"signal": "USR1@soon"}, "--signal: `soon` is not a length of time"),
        ({"output": "run-%J.log"}, "--output: `%J` is unknown"),
        ({"gang": True, "max_running": 2}, "cannot go with --max-running"),
        ({"indices": []}, "--count"),
        ({"retries": -1}, "--retries"),
    ],
)
def test_a_bad_option_is_named(options, error_text):
    with pytest.raises(MoorageError, match=error_text):
        request_for(**options)


@pytest.mark.parametrize(
    ("program", "error_text"),
    [
        ("./absent", "no such program"),
        ("./notes.txt", "not an executable file"),
        ("notes.txt", r"did you mean \./notes.txt"),
        ("echo hello", "write sh -c"),
    ],
)
def test_a_program_that_cannot_run_is_refused_with_a_hint(tmp_path, program, error_text):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(MoorageError, match=error_text):
        command_for([program], {"folder": tmp_path}, Request())


def test_an_earlier_job_may_still_build_the_program(tmp_path):
    assert command_for(["./built"], {"folder": tmp_path}, Request(after=(1,))).words == [b"./built"]


@pytest.mark.parametrize("indices", [[0], [4, 2, 2], [1, 2, 3, 7, 9, 11, 12], range(5, 10**6, 11)])
def test_chosen_indices_are_kept_as_ranges(indices):
    request = request_for(indices=indices)
    assert (list(request.indices()), len(request.index_ranges) <= 3) == (sorted(set(indices)), True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_lines_of_a_sweep_are_read_as_editors_save_them(tmp_path, encoding, newline):
    (tmp_path / "lines").write_bytes(newline.join(["", "é 1 ", " ", "b"]).encode(encoding))
    assert items_for({"each": tmp_path / "lines"}) == ["é 1".encode(), b"b"]


@pytest.mark.parametrize("words", [["./job"], ["job"], ["bash", "-e", "job"], ["python3", "job"]])
def test_sbatch_lines_are_found_however_the_script_is_run(tmp_path, words):
    for name, text in ("job", "#!/bin/sh\n#SBATCH -t 5\n"), ("python3", ""):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    with pytest.raises(MoorageError, match="line 2: `#SBATCH -t 5` would have no effect"):
        command_for(words, {"folder": tmp_path, "env": {"PATH": f"{tmp_path}:/bin"}}, Request())


@pytest.mark.parametrize(
    ("line", "parts"),
    [
        ("/bin/bash -l", (["/bin/bash", "-l"], [])),
        ("bash -euo pipefail", (["bash", "-euo", "pipefail"], [])),
        ("sh -e -s -- one", (["sh", "-e"], ["one"])),
        ("env A=1 python3 -u - one -x", (["env", "A=1", "python3", "-u"], ["one", "-x"])),
        *((line, None) for line in ("sh -c true", "python -m http", "python -V", "sh job -", "env", "which bash")),
    ],
)
def test_an_interpreter_that_would_run_its_standard_input_is_recognised(line, parts):
    assert split_at_standard_input(line.split()) == parts


def test_a_sweep_must_use_its_lines():
    with pytest.raises(MoorageError, match=r"--each needs a \{\}"):
        command_for(["true"], {"each": ["a"]}, Request())
