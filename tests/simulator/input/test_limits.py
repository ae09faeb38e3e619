"""The limits of the trace readers. Those that refuse a whole file are among the refusals in test_traces.py."""

import pytest

from moorage.model.errors import MoorageError
from moorage.model.events import Submit
from moorage.simulator.input.detect import read_workload
from moorage.simulator.input.traces.sacct import MAX_EXTRA_SEPARATORS, MAX_LINES_PER_ROW
from moorage.simulator.input.traces.table import HEADER_WITHIN_LINES
from moorage.simulator.input.traces.trace import MAX_ID_LENGTH

SACCT_HEADER = "JobID|JobName|Submit|Elapsed|NCPUS\n"
SACCT_ROW = "{}|{}|2020-01-01T00:00:00|00:00:09|1\n"


@pytest.fixture
def read(tmp_path):
    """The ids of a trace's jobs, and the causes for which rows are left out."""

    def read(text):
        (tmp_path / "trace").write_text(text)
        workload = read_workload(tmp_path / "trace")
        ids = [event.id for event in workload.events if isinstance(event, Submit)]
        return ids, [skipped.cause for skipped in workload.skipped]

    return read


@pytest.mark.parametrize("table", ["id,cpus\n1,1\n", SACCT_HEADER + SACCT_ROW.format(1, "a")], ids=["CSV", "sacct"])
def test_a_header_must_come_early(read, table):
    assert read("title\n" * (HEADER_WITHIN_LINES - 1) + table) == (["1"], [])
    with pytest.raises(MoorageError, match="no format"):
        read("title\n" * HEADER_WITHIN_LINES + table)


@pytest.mark.parametrize(
    ("mark", "most"), [("|", MAX_EXTRA_SEPARATORS), ("\n", MAX_LINES_PER_ROW - 1)], ids=["bars", "lines"]
)
def test_free_text_in_a_sacct_row(read, mark, most):
    def with_marks(count):
        return read(SACCT_HEADER + SACCT_ROW.format(1, f"x{mark}" * count) + SACCT_ROW.format(2, "a"))

    assert with_marks(most) == (["1", "2"], [])
    assert with_marks(most + 1) == (["2"], ["the fields do not match the header"])


def test_long_ids_are_cut_and_stay_apart(read):
    stem = "x" * MAX_ID_LENGTH
    assert read(f"id,cpus\n{stem}a,1\n{stem}b,1\n") == ([stem, f"{stem}.2"], [])


@pytest.mark.parametrize(
    ("column", "largest", "beyond", "cause"),
    [
        ("duration", "1e11", "2e11", "`duration` is too large"),
        ("submit", "1e11", "2e11", "`submit` is not a time in seconds or a date since 1970"),
        ("memory", "1024Pi", "1025Pi", "`memory` is too large"),
        ("gpus", "1024", "2e15", "`gpus` is too large"),
        ("priority", 2**31 - 1, 2**31, "`priority` is too large"),
        ("count", 2_000_000, 2_000_001, "the job has more than 2,000,000 tasks"),
    ],
)
def test_a_row_with_too_large_a_number_is_left_out(read, column, largest, beyond, cause):
    assert read(f"id,cpus,{column}\nin,1,{largest}\nout,1,{beyond}\n") == (["in"], [cause])
