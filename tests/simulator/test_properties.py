from collections import Counter
from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from moorage.model.decisions import Finished, Lost, Place, Preempt
from moorage.model.events import RemoveNode
from moorage.simulator import simulate
from moorage.simulator.input.traces import cells
from moorage.simulator.input.traces.trace import BadRow
from tests.simulator.support.workloads import config, job, node, queues

JOBS = st.lists(
    st.fixed_dictionaries(
        {
            "at": st.integers(0, 100),
            "queue": st.sampled_from(["root.a", "root.b"]),
            "cores": st.integers(1, 3),
            "count": st.integers(1, 4),
            "duration": st.sampled_from([0, 1, 30, 200]),
        }
    ),
    min_size=1,
    max_size=10,
)
PIECES = [*"0139 .,:-+/eEhmdTZGK²٣", "2025", "12", "31", "999999999999", "Mar", "UTC", "pm", "inf", "nan"]


@given(JOBS, st.integers(1, 150))
def test_every_task_runs_its_duration_once_and_the_summary_agrees_with_the_log(rows, failure):
    jobs = {f"j{number}": row for number, row in enumerate(rows)}
    cluster = [config(queues(a=2, b=3)), node("n1", 3), node("n2", 3), RemoveNode(at=failure, id="n2")]
    result = simulate([*cluster, *(job(id, **row) for id, row in jobs.items())])
    started, finished, core_seconds, starts = {}, Counter(), Counter(), Counter()
    for decision in result.decisions:
        row = jobs[decision.job]
        if isinstance(decision, Place):
            started[decision.task] = decision.at
            starts[row["queue"]] += 1
        elif isinstance(decision, Finished | Preempt | Lost):
            ran = decision.at - started.pop(decision.task)
            core_seconds[row["queue"]] += ran * row["cores"]
            assert ran == row["duration"] if isinstance(decision, Finished) else ran <= row["duration"]
            finished[decision.job] += isinstance(decision, Finished)
    assert finished == {id: row["count"] for id, row in jobs.items()}
    duration = result.summary.end - result.summary.begin
    for path, queue in result.summary.queues.items():
        assert (queue.starts, queue.use.get("vcore", 0) * duration) == (starts[path], approx(core_seconds[path]))


@settings(max_examples=1000)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=12).map("".join), st.booleans())
def test_any_cell_gives_a_sound_value_or_a_cause(text, decimal_comma):
    for read in (cells.whole, cells.cores, cells.size, cells.duration, cells.instant):
        with suppress(BadRow, cells.AmbiguousCell):
            assert 0 <= read(text, decimal_comma) < 2**63 * 1000
