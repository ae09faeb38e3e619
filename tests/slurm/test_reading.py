"""Slurm's units, options and patterns. The expected values follow its manual pages."""

import time
from datetime import datetime

import pytest

from moorage import MoorageError
from moorage.slurm import allocation, file_names, ids, sbatch, srun, units

MIB = 2**20


def request_of(line):
    given = sbatch.OPTIONS.parse(["-Jname", *line.split()])[0]
    return allocation.submit_options(given, allocation.read_shape(given, most_nodes=1))


@pytest.mark.parametrize(
    ("text", "seconds"),
    {"5": 300, "5:07": 307, "1:02:03": 3723, "2-3": 183600, "2-3:04": 183840, "2-3:04:05": 183845, "0": None}.items(),
)
def test_times(text, seconds):
    assert units.read_time_limit(text) == seconds


@pytest.mark.parametrize(
    ("text", "mebibytes"), {"4000": 4000, "4000M": 4000, "2G": 2048, "4g": 4096, "4GB": 4096, "1K": 1}.items()
)
def test_sizes_are_binary(text, mebibytes):
    assert units.read_memory(text) == mebibytes * MIB


def test_dates():
    expected = datetime(2030, 1, 31, 18).timestamp()
    written = ["2030-01-31T18:00", "2030-01-31T18:00:00", "01/31/30-18:00", "013130-18:00", "01.31.30-18:00"]
    assert list(map(units.read_moment, written)) == [expected] * 5
    assert units.read_moment("0131") == datetime(datetime.now().year, 1, 31).timestamp()
    assert units.read_moment("now-2days") == pytest.approx(time.time() - 172_800, abs=600)
    with pytest.raises(ValueError, match="not a date"):
        units.read_moment("soon")


def test_formats():
    assert [units.format_duration(s, short=True) for s in (5, 3725, 90_000)] == ["0:05", "1:02:05", "1-01:00:00"]
    assert [units.format_duration(65), units.format_duration(None)] == ["00:01:05", "UNLIMITED"]
    assert [units.format_memory(size) for size in (0, 4000 * MIB, 4096 * MIB)] == ["0", "4000M", "4G"]
    assert units.expand_hosts("a,g[08-10,3].lab") == ["a", "g08.lab", "g09.lab", "g10.lab", "g3.lab"]


def test_ids():
    own = ids.TASK_ID_BASE + 12 * ids.TASK_ID_STRIDE + 3
    assert ids.read_targets(f"12,12_3 12_[1-2,9%4],{own}") == [(12, ()), (12, (3,)), (12, (1, 2, 9)), (12, (3,))]
    for text in "x", "12_", "12_[3-1]", "12_[0-999999999]", "-1":
        with pytest.raises(MoorageError, match="Invalid job id"):
            ids.read_target(text)


def test_options_are_read_as_getopt_long_does():
    given, command = srun.OPTIONS.parse(["-ln2", "--job-n", "a b", "--exclusive", "-K", "-c", "3", "ls", "-l"])
    assert given == {"label": "", "ntasks": "2", "job-name": "a b", "exclusive": "", "kill-on-bad-exit": ""} | {
        "cpus-per-task": "3"
    }
    assert command == ["ls", "-l"]


@pytest.mark.parametrize(
    ("line", "cpus", "gpus", "mebibytes"),
    [
        ("", 1, None, None),
        ("-n4 -c2 --mem=1G", 8, None, 1024),
        ("--ntasks-per-node=2 -c3 --mem-per-cpu=100", 6, None, 600),
        ("--gres=gpu:2", None, 2, None),
        ("--gres=gpu -N1-4 -c2", 2, 1, None),
        ("-n3 --gpus-per-task=1 --mem-per-gpu=1G", 3, 3, 3072),
        ("--gpus=2 --cpus-per-gpu=3", 6, 2, None),
        ("--gpus=2 --ntasks-per-gpu=2", 4, 2, None),
    ],
)
def test_an_allocation_is_the_sum_of_its_tasks(line, cpus, gpus, mebibytes):
    request = request_of(line)
    assert (request["cpus"], request["gpus"], request["memory"]) == (cpus, gpus, mebibytes and mebibytes * MIB)


@pytest.mark.parametrize(
    ("line", "named"),
    {
        "-C a100": "--constraint",
        "-q high": "--qos",
        "--begin=now+1hour": "--begin",
        "--switches=1": "--switches",
        "-N2": "--nodes=2",
        "-n4 --ntasks-per-node=2": "more nodes",
        "--gres=gpu:a100:1": "gpu:a100:1",
        "--gpus=a100:1": "--gpus",
        "--gres=shard:1": "shard",
        "--gpu-bind=closest": "--gpu-bind",
        "-p a,b": "several partitions",
        "-M other": "--clusters",
        "--mem=1 --mem-per-cpu=1": "mutually exclusive",
        "--mem=1.5G": "--mem",
        "-t 1h": "--time",
        "-c0": "--cpus-per-task",
        "--signal=NOPE@3": "--signal",
        "--me=1": "ambiguous",
        "--hold=yes": "takes no value",
        "--time": "needs a value",
    }.items(),
)
def test_what_we_lack_or_cannot_read_is_refused_by_name(line, named):
    with pytest.raises(MoorageError, match=named):
        request_of(line)


@pytest.mark.parametrize(
    ("pattern", "alone", "in_array"),
    [
        ("%A_%3a", "%j_4294967294", "%j_%3a"),
        ("%4j-%2t", "%4j-01", "%4j_%a-01"),
        ("%J.%N.%x", "%j.0.h%%j.%x", "%j_%a.0.h%%j.%x"),
        ("100%%/%z%", "100%%/%%z%%", "100%%/%%z%%"),
        ("a\\%j", "a%%j", "a%%j"),
    ],
)
def test_file_name_patterns(pattern, alone, in_array):
    known = {"N": "h%j", "n": 0, "s": 0, "t": 1}
    assert [file_names.translate(pattern, is_array=each, known=known) for each in (False, True)] == [alone, in_array]
