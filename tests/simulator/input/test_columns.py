"""Files from which a reader could take plausible wrong numbers."""

import random
from collections import Counter
from datetime import datetime, timedelta

import pytest

from moorage.model.errors import MoorageError
from moorage.model.events import SetNode, Submit
from moorage.model.quantity import GPU
from moorage.simulator.input.detect import read_workload
from moorage.simulator.input.traces.nodes import capacity_of
from moorage.simulator.input.traces.sacct import COMMAND

GIB = 1 << 30
WAIT_AS_QUEUE = """job_id,vc,gpu_num,cpu_num,node_num,submit_time,start_time,duration,queue
1,red,1,4,1,2021-02-01 09:00:00,2021-02-01 09:00:00,3600,0
2,blue,0,16,1,2021-02-01 09:01:00,2021-02-01 09:01:45,600,45
"""
SACCT = "JobID|Account|Partition|Submit|Elapsed|NCPUS|NNodes|{}|\n1|lab|long|2019-03-01T10:00:00|01:00:00|2|2|{}|\n"


@pytest.fixture
def read(tmp_path):
    def read(trace, *columns, nodes=None):
        (tmp_path / "trace").write_text(trace)
        (tmp_path / "nodes.csv").write_text(nodes or "")
        return read_workload(tmp_path / "trace", [str(tmp_path / "nodes.csv")] if nodes else [], columns)

    return read


def jobs_of(workload):
    return [event for event in workload.events if isinstance(event, Submit)]


def total(job):
    amounts = Counter()
    for group in job.tasks:
        amounts.update({name: amount * group.count / 1000 for name, amount in group.resources.items()})
    return dict(amounts)


@pytest.mark.parametrize(
    ("headings", "row", "columns", "expected"),
    [
        ("cpu_request,gpu_request,worker_num", "12,1,16", [], {"vcore": 192, GPU: 16}),
        ("Number of GPUs,CPU cores,Memory (GB)", "2,8,4", [], {"vcore": 8, GPU: 2, "memory": 4 * GIB}),
        ("requested_gpus,allocCpus,req_mem_mib", "2,8,1024", [], {"vcore": 8, GPU: 2, "memory": GIB}),
        (
            "node_count,gpus_per_node,cpus_per_gpu,mem_per_cpu",
            "2,4,3,1G",
            [],
            {"vcore": 24, GPU: 8, "memory": 24 * GIB},
        ),
        ("nodes,workers,gpus", "2,2,16", [], {GPU: 16}),
        ("gpu,gpu_count", "A100,2", [], {GPU: 2}),
        ("gpus,gpu_limit,cpu_time,mem_used,program", "1,2,50,3,x", [], {GPU: 1}),
        ("cards,ram", "2,16", ["gpus=Cards", "memory_gb=ram"], {GPU: 2, "memory": 16 * GIB}),
        ("gpus,peak_mb", "1,1024", ["memory=peak_mb"], {GPU: 1, "memory": GIB}),
        ("gpus,granted", "1,4", ["gpus=granted"], {GPU: 4}),
        ("cpus,gpu_slot", "1,7", ["ignore=gpu_slot"], {"vcore": 1}),
    ],
)
def test_what_a_row_asks_for(read, headings, row, columns, expected):
    (job,) = jobs_of(read(f"id,duration,{headings}\na,60,{row}\n", *columns))
    assert total(job) == expected


def test_options_alone_can_name_every_column_of_a_trace_and_its_nodes(read):
    columns = "id=Auftrag", "duration_min=Dauer", "gpus=Karten", "gang_size=Anzahl", "name=Rechner", "gpus=Plätze"
    workload = read("Auftrag;Dauer;Karten;Anzahl\nx;1,5;2;3\n", *columns, nodes="Rechner,Plätze\nr1,8\n")
    node, job = workload.events
    assert (node.id, len(node.devices)) == ("r1", 8)
    assert (job.id, job.gang, job.tasks[0].duration, total(job)) == ("x", True, 90, {GPU: 6})


def test_a_node_list_with_capacity_headings(read):
    workload = read("id,gpus\na,1\n", nodes="gpu_model,gpu_capacity_num,cpu_num,node_name,cpu_arch\nA10,8,128,0,arm\n")
    (node,) = (event for event in workload.events if isinstance(event, SetNode))
    assert (capacity_of(node).quantities(), node.labels) == (
        {GPU: "8", "vcore": "128"},
        {"model": "A10", "cpu_arch": "arm"},
    )


REFUSED = {
    "unknown GPU heading": ("id,cpus,GPUs wanted\na,1,2\n", [], "line 1.*--column 'gpus=GPUs wanted'"),
    "accelerators": ("id,cpus,accelerators\na,1,2\n", [], "--column gpus=accelerators.*--column ignore=accelerators"),
    "CPUs per task": ("id,gpus,cpus_per_task\na,1,2\n", [], "--column cpus=cpus_per_task"),
    "only a limit": ("id,cpus,memory_limit\na,1,2Gi\n", [], "--column memory=memory_limit"),
    "unknown submit heading": ("id,cpus,arrived\na,1,5\n", [], "--column submit=arrived"),
    "unknown duration heading": ("id,cpus,run_length\na,1,5\n", [], "--column duration=run_length"),
    "models as GPUs": ("id,cpus,gpu\na,1,\nb,1,A100\n", [], "line 3: `gpu` is not a number.*--column gpus=HEADING"),
    "memory without a unit": ("id,memory_request\na,120\n", [], "--column memory_gb=memory_request"),
    "times as queues": ("id,cpus,queue\na,1,0.5\n", [], "--column wait=queue"),
    "nothing to multiply by": ("id,gpus,mem_per_cpu\na,1,2G\n", [], "needs --column cpus=HEADING"),
    "no such column": ("id,cpus\na,1\n", ["gpus=cards"], "no column `cards`; the headings are: id, cpus"),
    "no such name": ("id,cpus,x\na,1,1\n", ["gups=x"], "--column gups=x .* names none of: id, submit"),
    "not a pair": ("id,cpus\na,1\n", ["gpus"], "write NAME=HEADING"),
    "a workload has no columns": ('{"at":0,"type":"node","id":"n"}', ["gpus=x"], "only a CSV"),
    "sacct with an added column": (SACCT.format("MyGPUs", 2), [], "--column gpus=MyGPUs"),
    "sacct without a run time": (
        "ReqCPUS|Submit|Timelimit\n4|2024-02-01T08:00:00|04:00:00\n",
        [],
        "lacks Elapsed, the run",
    ),
    "the same with commas": (
        "ReqCPUS,Submit,Timelimit\n4,2024-02-01T08:00:00,04:00:00\n",
        [],
        "lacks Elapsed, the run",
    ),
    "sacct without a header": (SACCT.partition("\n")[2], [], "sacct without its header.*Add a first line"),
    "aligned sacct": ("JobID    JobName \n-------- ------- \n1        x\n", [], "aligned output of sacct"),
    "PBS": ("03/01/2020 11:00:10;E;1.head;user=ann queue=work\n", [], "line 1: this is a PBS.*Convert its `E` records"),
    "LSF": ('"JOB_FINISH" "10.1" 1583060410 7\n', [], "LSF accounting log"),
}


@pytest.mark.parametrize(("trace", "columns", "message"), REFUSED.values(), ids=REFUSED)
def test_a_doubtful_file_is_refused_with_what_to_do(read, trace, columns, message):
    with pytest.raises(MoorageError, match=message):
        read(trace, *columns)


def test_an_unused_resource_in_a_node_list_is_refused(read):
    with pytest.raises(MoorageError, match=r"nodes\.csv, line 1.*--column gpus=accelerators"):
        read("id,cpus\na,1\n", nodes="name,cpus,accelerators\nn,4,8\n")


@pytest.mark.parametrize(
    ("trace", "columns", "queues"),
    [
        (WAIT_AS_QUEUE, [], ["red", "blue"]),
        (WAIT_AS_QUEUE.replace("vc", "kind"), [], [None, None]),
        (WAIT_AS_QUEUE, ["queue=queue"], ["0", "45"]),
        ("id,queue\na,1\nb,2\n", [], ["1", "2"]),
        ("id,team\na,7.0\nb,7\n", [], ["7", "7"]),
        ('"JobID"|"Account"|"Submit"|"Elapsed"|"NCPUS"\n"1"|"lab"|"2019-03-01T10:00:00"|"9"|"1"\n', [], ["lab"]),
        (SACCT.format("State", "FAILED"), ["queue=Partition"], ["long"]),
    ],
)
def test_which_column_names_the_queue(read, trace, columns, queues):
    assert [job.queue for job in jobs_of(read(trace, *columns))] == queues


@pytest.mark.parametrize(
    ("heading", "cell", "gpus"),
    [
        ("AllocGRES", "gpu:2", 2),
        ("AllocGRES", "nic:1,gpu:v100:2(IDX:0-1),gpu:2080ti:4", 6),
        ("AllocGRES", "7696487:4", 4),
        ("AllocGRES", "gpumem:4", 0),
        ("ReqGRES", "gpu", 2),
        ("ReqGRES", "gpu:k80:3", 6),
        ("AllocTRES|AllocGRES", "cpu=2,node=2|gpu:2", 2),
    ],
)
def test_gpus_in_an_old_sacct_dump(read, heading, cell, gpus):
    (job,) = jobs_of(read(SACCT.format(heading, cell)))
    assert total(job).get(GPU, 0) == gpus


def test_a_dump_that_cannot_show_gpus_says_so(read):
    assert "so no job takes a GPU" in read(SACCT.format("State", "FAILED")).notes[0]


def test_the_recommended_command_keeps_requeued_runs_and_each_is_a_job(read):
    header = COMMAND.split()[-1].replace(",", "|")
    row = "7|u|g|lab|2024-01-01T0{0}:00:00|2024-01-01T0{0}:00:30|Unknown|00:10:00|01:00:00|cpu=1|cpu=1\n"
    assert "--duplicates" in COMMAND
    assert read(f"{header}\n{row.format(1)}{row.format(2)}").real_waits == {"7": 30, "7.2": 30}


def test_jobs_alive_at_either_edge_count(read):
    rows = "before,8,,,500\nafter,8,100,150,\ninside,8,100,100,200\nthroughout,8,,,\npending,8,300,,\n"
    workload = read("id,cpus,creation_time,scheduled_time,deletion_time\n" + rows)
    runs = {job.id: (job.at, job.tasks[0].duration) for job in jobs_of(workload)}
    assert runs == {"before": (0, 500), "throughout": (0, 500), "after": (100, 350), "inside": (100, 100)}
    assert [(rows.cause, rows.lines) for rows in workload.skipped] == [("the job never started", [6])]


def test_the_edges_of_a_trace_with_dates_and_run_times(read):
    rows = "a,2025-01-01 10:00:00,2025-01-01 11:00:00,3600\nb,2025-01-01 10:30:00,,\nblank,,,\n"
    runs = [(job.id, job.at, job.tasks[0].duration) for job in jobs_of(read("id,start,end,duration\n" + rows))]
    assert runs == [("a", 0, 3600), ("b", 1800, 1800)]


def date(seconds):
    return (datetime(2024, 1, 1) + timedelta(seconds=seconds)).isoformat()


FORMATS = {
    "CSV": ("submit,start,duration,nodes,cpus,gpus", "{submit},{start},{run},{nodes},{cpus},{gpus}"),
    "CSV with ends": ("submit;start;end;nodes;cpus;gpus", "{at};{start_at};{end_at};{nodes};{cpus};{gpus}"),
    "sacct": ("Submit|Start|End|AllocTRES", "{at}|{start_at}|{end_at}|cpu={cpus},gres/gpu={gpus},node={nodes}"),
    "sacct from a spreadsheet": (
        "Submit,Start,ElapsedRaw,AllocTRES",
        '{at},{start_at},{run},"cpu={cpus},gres/gpu:a={gpus},node={nodes}"',
    ),
    "SWF": ("; MaxProcs: 64", "1 {submit} {wait} {run} {cpus} -1 -1 -1 -1 -1 1 1 1 -1 1 -1 -1 -1"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_readers_totals_equal_the_sums_over_its_rows(read, name):
    rng, rows = random.Random(1), []
    for submit in range(0, 30_000, 20):
        wait, run, nodes = rng.randrange(500), rng.randint(1, 9000), rng.choice([1, 1, 2, 3])
        row = {"submit": submit, "wait": wait, "start": submit + wait, "run": run, "nodes": nodes}
        row |= {"at": date(submit), "start_at": date(submit + wait), "end_at": date(submit + wait + run)}
        rows.append(row | {"cpus": rng.randint(3, 64), "gpus": 0 if name == "SWF" else rng.randrange(17)})
    header, form = FORMATS[name]
    workload = read("\n".join([header, *(form.format(**row) for row in rows)]))
    for resource, field in ("vcore", "cpus"), (GPU, "gpus"):
        found = sum(total(job).get(resource, 0) * job.tasks[0].duration for job in jobs_of(workload))
        assert found == sum(row[field] * row["run"] for row in rows)
    assert sum(workload.real_waits.values()) == sum(row["wait"] for row in rows)
