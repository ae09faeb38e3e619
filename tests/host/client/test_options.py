import pytest

from moorage.host.api.jobs import MAX_DEPENDENCIES, MAX_TASKS, Request
from moorage.host.client.command import command_for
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
