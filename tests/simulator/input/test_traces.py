import gzip

import pytest

from moorage.model.decisions import Place
from moorage.model.errors import MoorageError
from moorage.model.events import SetNode, Submit
from moorage.model.quantity import GPU
from moorage.model.resources import Resources
from moorage.simulator import simulate
from moorage.simulator.input import files
from moorage.simulator.input.detect import read_workload
from moorage.simulator.input.traces.nodes import capacity_of, read_nodes
from tests.support import PROJECT

EXAMPLES = PROJECT / "examples/traces"
CSV = """id,submit,duration,queue,cpus,memory
a,2025-03-13 08:00:00,90,team-a,1.5,4Gi
b,2025-03-13 08:01:00,5400,team-b,2,512Mi
"""
SWF_ROW = "{} 10 -1 {} 4 -1 -1 {} 600 -1 1 7 2 -1 1 -1 -1 -1\n"
HWLOC = """<?xml version="1.0"?><topology version="2.0">
<object type="Machine" os_index="0" cpuset="0x3" nodeset="0x1">
<object type="NUMANode" os_index="0" cpuset="0x3" nodeset="0x1" local_memory="1073741824"/>
<object type="Core" os_index="0" cpuset="0x1"><object type="PU" os_index="0" cpuset="0x1"/></object>
<object type="Core" os_index="1" cpuset="0x2"><object type="PU" os_index="1" cpuset="0x2"/></object>
</object></topology>"""


@pytest.fixture
def saved(tmp_path):
    def save(content, name="trace"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def jobs_of(workload):
    return {event.id: event for event in workload.events if isinstance(event, Submit)}


def nodes_of(workload):
    return [event for event in workload.events if isinstance(event, SetNode)]


def left_out(workload):
    return {skipped.cause: skipped.lines for skipped in workload.skipped}


def parts(job):
    return [(group.count, group.resources.quantities()) for group in job.tasks]


def test_a_plain_csv(saved):
    a, b = jobs_of(read_workload(saved(CSV))).values()
    assert (a.at, a.queue, a.tasks[0].duration, parts(a)) == (0, "team-a", 90, [(1, {"memory": "4Gi", "vcore": "1.5"})])
    assert (b.at, b.tasks[0].duration) == (60, 5400)


def test_a_unit_of_time_alone_heads_the_duration(saved):
    assert jobs_of(read_workload(saved("job;hours;gpus\na;1,5;2\n")))["a"].tasks[0].duration == 5400


def test_two_spellings_of_an_accent_name_one_queue(saved):
    a, b = jobs_of(read_workload(saved("id,queue\na,caf\u00e9\nb,cafe\u0301\n"))).values()
    assert a.queue == b.queue


SAME_CSV = {
    "gzipped": gzip.compress(CSV.encode()),
    "from Windows": ("\ufeff" + CSV.replace("\n", "\r\n")).encode(),
    "UTF-16 with tabs": CSV.replace(",", "\t").encode("utf-16"),
    "semicolons and decimal commas": "sep=;\n" + CSV.replace(",", ";").replace("1.5", "1,5"),
    "a title and empty rows": "Jobs of März\n\n".encode("cp1252") + CSV.replace("\nb", "\n,,,,,\nb").encode(),
    "other headings": CSV.replace("id,submit,duration,queue", "Job ID, Submit Time, Run time (s), ACCOUNT"),
    "day first": CSV.replace("2025-03-13", "13/03/2025"),
    "month first": CSV.replace("2025-03-13", "3/13/2025"),
    "month names": CSV.replace("2025-03-13", "13 Mar 2025"),
    "zones": CSV.replace("08:01:00", "09:01:00+01:00"),
    "clocks and words": CSV.replace(",90,", ",0:01:30,").replace("5400", "1h 30min"),
    "minutes": CSV.replace("duration", "duration_min").replace(",90,", ",1.5,").replace("5400", "90"),
    "sizes": CSV.replace("memory", "memory_gb").replace("4Gi", "4").replace("512Mi", "512 MB"),
    "full-width digits": CSV.replace("1.5", "\uff11\uff0e\uff15"),
    "unsorted": "\n".join(CSV.split("\n")[index] for index in (0, 2, 1)),
}


@pytest.mark.parametrize("content", SAME_CSV.values(), ids=SAME_CSV)
def test_a_csv_reads_the_same_however_it_was_saved(saved, content):
    assert read_workload(saved(content)).events == read_workload(saved(CSV)).events


REFUSED = {
    "day or month": (CSV.replace("2025-03-13", "03/04/2025"), "line 2, column `submit`.*day or its month"),
    "fraction or thousands": (CSV.replace("5400", '"5,400"'), "line 3, column `duration`.*thousands"),
    "hours or minutes": (CSV.replace("5400", "1:30"), "line 3.*hours or minutes"),
    "bytes or more": (CSV.replace("4Gi", "4"), "line 2.*no unit"),
    "day numbers": ("submit,duration,cpus\n45719.33333,5,1\n", "day numbers"),
    "dates among seconds": (CSV.replace("2025-03-13 08:01:00", "60"), "decades apart"),
    "duplicate columns": (CSV.replace("queue", "CPUs"), "line 1: two columns"),
    "open quote": (CSV.replace("team-a", '"team-a'), "line 2: a quote"),
    "huge cell": (CSV.replace("team-b", "b" * 200_000), "line 3: field larger"),
    "too wide": ("id,cpus" + ",x" * 1000 + "\n", "line 1: .* at most 1,000 columns"),
    "cut CSV": (CSV[:-12], "line 3: the file ends in the middle"),
    "cut SWF": (SWF_ROW.format(1, 5, 4) + SWF_ROW.format(2, 5, 4)[:20], "line 2: the file ends in the middle"),
    "cut sacct": ((EXAMPLES / "sacct.txt").read_text()[:-60], "line 10: the file ends in the middle"),
    "cut gzip": (gzip.compress(CSV.encode())[:-12], r"line \d: the gzip data is cut off"),
    "damaged gzip": (gzip.compress(CSV.encode())[:10] + b"\xff" * 50, "gzip data is damaged"),
    "cut workload": ('{"at":0,"type":"node","id":"n"}\n{"at":0,"ty', "line 2: the file ends in the middle"),
    "bad event": ('{"at":0,"type":"node","id":"n"}\n\n{"at":0,"type":"node","id":"m","size":1}\n', "line 3.*`size`"),
    "overflow": ('{"at":0,"type":"node","id":"n","capacity":{"memory":"99Ei"}}', "line 1.*too large"),
    "deep JSON": ('{"at":0,"type":"node","id":"n","capacity":{"a":' + "[" * 100_000, "line 1.*nested too deeply"),
    "JSON array": ('[{"at":0,"type":"node","id":"n"}]', "line 1.*own line"),
    "newer recording": ('{"type":"recording","version":2}\n', "version 2"),
    "sacct's default columns": ("JobID|JobName|State\n1|a|FAILED\n", "lacks Submit and Elapsed.*sacct -aXP"),
    "no usable row": ("submit,duration\nsoon,1\n", r"no job that can be replayed\nline 2.*`submit` is not a time"),
    "a node list": ((EXAMPLES / "nodes.csv").read_text(), "give it to --nodes"),
    "prose": ("Dear all,\nthe cluster is down.\n", "no format that can be replayed"),
    "binary": (b"PK\x03\x04\0\0\x81\x8d", "is not text"),
    "empty": ("\n", "is empty"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_read_is_refused_with_its_place(saved, content, message):
    with pytest.raises(MoorageError, match=message):
        read_workload(saved(content))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_size_of_a_file_is_limited(saved, monkeypatch, pack):
    monkeypatch.setattr(files, "MAX_BYTES", 1 << 20)
    with pytest.raises(MoorageError, match="more than 1 MiB"):
        read_workload(saved(pack(b"\n" * (3 << 20))))


def test_unusable_rows_are_counted_by_cause(saved):
    rows = ["0,5,1", "1,,1", "2,5,many", "3,-5,1", "4,5,0", "5,5,1,extra", *["6,,1"] * 3]
    workload = read_workload(saved("submit,duration,cpus\n" + "\n".join(rows)))
    assert len(jobs_of(workload)) + sum(skipped.rows for skipped in workload.skipped) == len(rows)
    assert left_out(workload) == {
        "there is no run time": [3, 8, 9],
        "`cpus` is not a number": [4],
        "`duration` is negative": [5],
        "the job asks for nothing": [6],
        "there are more cells than headings": [7],
    }


def test_a_resource_with_no_number_gets_a_default_and_a_note(saved):
    rows = "a,2,n/a,1Gi,\nb,1,,1Gi,\nc,1,0,1Gi,-\nd,1,4,N/A,1\ne,1,n/a,n/a,\n"
    workload = read_workload(saved("id,nodes,Cores,memory,gpus\n" + rows))
    assert {id: parts(job) for id, job in jobs_of(workload).items()} == {
        "a": [(2, {"memory": "512Mi", "vcore": "1"})],
        "b": [(1, {"memory": "1Gi", "vcore": "1"})],
        "c": [(1, {"memory": "1Gi"})],
        "d": [(1, {GPU: "1", "vcore": "4"})],
    }
    assert [note for note in workload.notes if "no number" in note] == [
        "Jobs with no number under `Cores` take one CPU on each node: 2, the first on line 2.",
        "Jobs with no number under `gpus` take no GPU: 1, the first on line 4.",
        "Jobs with no number under `memory` take no memory: 1, the first on line 5.",
    ]
    assert left_out(workload) == {"the job asks for nothing": [6]}


def test_a_last_row_of_totals_is_no_job_and_no_node(saved):
    workload = read_workload(saved("job,hours,gpus\nsum,1,1\nb,2,1\nTotal,3,2\n"))
    assert (list(jobs_of(workload)), left_out(workload)) == (["sum", "b"], {"the row is a total": [4]})
    assert [node.id for node in read_nodes([str(saved("```\nname,gpus\na,8\nTotal:,8\n```\n"))])] == ["a"]


def test_repeated_ids_stay_separate_jobs(saved):
    assert list(jobs_of(read_workload(saved("id,cpus\n7,1\n7,1\n7.2,1\n7,1\n")))) == ["7", "7.3", "7.2", "7.4"]


def test_a_job_on_several_nodes_is_a_gang_with_nothing_lost_to_rounding(saved):
    (job,) = jobs_of(read_workload(saved("nodes,cpus,gpus\n3,10,5\n"))).values()
    assert job.gang
    assert parts(job) == [(1, {GPU: "2", "vcore": "4"}), (1, {GPU: "2", "vcore": "3"}), (1, {GPU: "1", "vcore": "3"})]


def test_the_default_cluster_covers_the_usual_demand_and_not_a_brief_peak(saved):
    workload = read_workload(saved("submit,duration,cpus\n" + "0,1000,8\n" * 3 + "500,10,8\n" * 20))
    assert [node.capacity for node in nodes_of(workload)] == [Resources.parse({"vcore": 8})] * 3
    assert "3 nodes of 8 CPUs" in " ".join(workload.notes)


def test_a_resource_that_no_node_states_is_left_out_with_a_note(saved):
    workload = read_workload(saved(CSV), ["cpus=4"])
    assert parts(jobs_of(workload)["b"]) == [(1, {"vcore": "2"})]
    assert "No node states its memory" in " ".join(workload.notes)


def test_swf_needs_no_other_argument(saved):
    header = "; MaxProcs: 48\n; Queue: 1 short\n"
    workload = read_workload(
        saved(header + SWF_ROW.format(1, 50, 40) + SWF_ROW.format(2, 50, -1) + SWF_ROW.format(3, -1, 1))
    )
    first, second = jobs_of(workload).values()
    assert [node.capacity for node in nodes_of(workload)] == [Resources.parse({"vcore": 48})]
    assert (first.at, first.queue, first.user, first.groups, first.gang) == (10, "short", "u7", ("g2",), False)
    assert (first.tasks[0].duration, first.tasks[0].time_limit) == (50, 600)
    assert (parts(first), parts(second)) == ([(1, {"vcore": "40"})], [(1, {"vcore": "4"})])
    assert list(left_out(workload).values()) == [[5]]


def test_an_swf_job_spreads_over_the_given_nodes(saved):
    (job,) = jobs_of(read_workload(saved(SWF_ROW.format(1, 50, 40)), ["4xcpus=16"])).values()
    assert (job.gang, parts(job)) == (True, [(1, {"vcore": "14"}), (2, {"vcore": "13"})])


def test_sacct_with_bars_line_breaks_and_steps():
    workload = read_workload(EXAMPLES / "sacct.txt")
    jobs = jobs_of(workload)
    assert {
        id: (job.at, job.user, job.queue, job.tasks[0].duration, job.tasks[0].time_limit) for id, job in jobs.items()
    } == {
        "101": (0, "user1", "team-a", 5400, 7200),
        "102": (300, "user2", "team-b", 93_600, 172_800),
        "103_1": (600, "user1", "team-a", 250, 1800),
        "103_2": (600, "user1", "team-a", 340, 1800),
        "104": (1200, "user3", "team-b", 2400, None),
    }
    assert (jobs["101"].gang, parts(jobs["101"])) == (True, [(2, {"memory": "64Gi", "vcore": "32"})])
    assert parts(jobs["102"]) == [(1, {"memory": "64Gi", GPU: "4", "vcore": "16"})]
    assert left_out(workload) == {"the row is a step, which runs inside its job": [3], "the job did not run": [10]}


def test_old_sacct_with_a_damaged_row_and_a_broken_last_column(saved):
    dump = """JobID|Submit|Elapsed|NCPUS|NNodes|ReqMem|SubmitLine
1|2020-01-01T00:00:00|05:00|4|2|100Mc|sbatch --wrap=a
b | c
2|2020-01-01T00:00:00|soon|4|2|1Gn|sbatch
3|2020-01-01T00:00:00|00:00:09|2K|2|1Gn|sbatch
"""
    workload = read_workload(saved(dump))
    assert {id: (job.tasks[0].duration, parts(job)) for id, job in jobs_of(workload).items()} == {
        "1": (300, [(2, {"memory": "200Mi", "vcore": "2"})]),
        "3": (9, [(2, {"memory": "1Gi", "vcore": "1024"})]),
    }
    assert left_out(workload) == {"the fields do not match the header": [4]}


def test_a_traces_gpus_are_those_of_the_nodes_vendor(saved):
    card = '<object type="PCIDev" pci_busid="0000:03:00.0" pci_type="0380 [1002:740f]"/>'
    node = saved(HWLOC.replace("</object></topology>", f"{card}</object></topology>"), "amd.xml")
    total = simulate(saved("id,duration,gpus\na,60,1\n"), nodes=[str(node)]).summary.total
    assert (total.starts, total.use) == (1, {"amd.com/gpu": 1})


def test_nodes_from_a_list_from_sizes_and_from_hwloc(saved):
    nodes = read_nodes([str(EXAMPLES / "nodes.csv"), "2xcpus=4,memory=1G", "cpus=1", f"2x{saved(HWLOC, 'duo.xml')}"])
    assert [node.id for node in nodes[3:]] == [
        "big-4",
        "small-1",
        "small-2",
        "node1",
        "node2",
        "node3",
        "duo-1",
        "duo-2",
    ]
    assert capacity_of(nodes[0]) == Resources.parse({"vcore": 64, "memory": "512Gi", GPU: 8})
    assert (len(nodes[0].devices), nodes[0].labels) == (8, {"rack": "r1", "model": "A100"})
    assert [numa.cpus for numa in nodes[-1].numa] == [2]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("missing.csv", "no such file"),
        ("cpus=4,gpsu=1", "`gpsu=1` is not"),
        ("cpus=4,memory=64", "no unit"),
        ("gpus=0.5", "whole number of GPUs"),
        ("gpus=2000", "at most 1,024"),
        ("999999xcpus=1", "at most 200,000 nodes"),
        ("name,cpus\na,1\na,2\n", "line 3: there already is a node called `a`"),
        ("name,cpus\na,lots\n", "line 2: `cpus` is not a number"),
        ("name,cpus,gpus\na,n/a,8\nb,4,\n", "line 2: other nodes state their `cpus`"),
    ],
)
def test_an_invalid_cluster_is_refused(saved, nodes, message):
    with pytest.raises(MoorageError, match=message):
        read_nodes([str(saved(nodes)) if "\n" in nodes else nodes])


def test_the_layout_of_alibabas_pod_and_node_lists(saved):
    pods = """name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,qos,creation_time,deletion_time,scheduled_time
whole,12000,16384,2,1000,,LS,0,900,100
share,500,1024,1,460,T4|P100|T4,BE,50,70,50
pending,1000,1024,1,1000,,LS,60,80,
"""
    nodes = saved("sn,cpu_milli,memory_mib,gpu,model\nn0,64000,262144,2,P100\nn1,96000,262144,8,T4\n", "nodes.csv")
    workload = read_workload(saved(pods), [str(nodes)])
    whole, share = jobs_of(workload).values()
    assert (whole.tasks[0].duration, parts(whole)) == (800, [(1, {"memory": "16Gi", GPU: "2", "vcore": "12"})])
    assert (share.tasks[0].resources[GPU], share.tasks[0].selector) == (460, {"model": ["T4", "P100"]})
    assert left_out(workload) == {"the job never started": [4]}
    assert [(node.id, len(node.devices)) for node in nodes_of(workload)] == [("n0", 2), ("n1", 8)]


def test_the_layout_of_philly(saved):
    rows = "2017-10-09 07:00:10,60.0,1,60.0,aa\n2017-10-09 07:00:00,5.0,16,80.0,bb\n"
    nodes = saved("vc,node num\naa,1\nbb,2\n", "nodes.csv")
    workload = read_workload(saved("timestamp,duration,num_gpus,gpu_time,cluster\n" + rows), [str(nodes)])
    assert [(job.at, job.queue, job.gang, parts(job)) for job in jobs_of(workload).values()] == [
        (0, "bb", True, [(2, {GPU: "8"})]),
        (10, "aa", False, [(1, {GPU: "1"})]),
    ]
    assert [len(node.devices) for node in nodes_of(workload)] == [8, 8, 8]


def test_the_layout_of_the_helios_sample_counts_microseconds_and_has_no_real_limits(saved):
    trace = "# A title\njob_id,tenant,submit_time,num_chips,duration_s,walltime_limit_s\n7,vcA,5835000000,128,90,90\n"
    job = jobs_of(read_workload(saved(trace)))["7"]
    assert (job.at, job.tasks[0].time_limit, parts(job)) == (5835, None, [(16, {GPU: "8"})])


def test_the_layout_of_eagle(saved):
    trace = """job_id,account,partition,wallclock_req,nodes_req,processors_req,gpus_req,mem_req,submit_time,run_time
5,a1,p1,7200.0,2,72,4,2048.0,2019-01-01 08:55:55,99.0
"""
    job = jobs_of(read_workload(saved(trace)))["5"]
    assert (job.queue, job.gang, job.tasks[0].duration, job.tasks[0].time_limit) == ("a1", True, 99, 7200)
    assert parts(job) == [(2, {"memory": "1Gi", GPU: "2", "vcore": "36"})]


def test_bars_in_several_sacct_fields_shift_nothing(saved):
    row = "lab|{0}|cpu=2,node=1|{0}|56|{1}|{0}|CANCELLED by 7|2021-10-05T11:26:12|{0}|00:00:00|1440|ann|{0}\n"
    header = "Account|AdminComment|AllocTRES|Constraints|ElapsedRaw|JobID|JobName|State|Submit|SubmitLine|Suspended|"
    texts = ["plain", "a|b", "env | grep x | sed y", "x|y|z", "two\nlines | here"]
    dump = header + "TimelimitRaw|User|WorkDir\n" + "".join(row.format(text, id) for id, text in enumerate(texts))
    jobs = jobs_of(read_workload(saved(dump)))
    found = {id: (job.user, job.tasks[0].duration, job.tasks[0].time_limit) for id, job in jobs.items()}
    assert found == dict.fromkeys("01234", ("ann", 56, 86_400))


@pytest.mark.parametrize(("cluster", "nodes_used"), [("4xcpus=64", 3), ("2xcpus=64", 1)])
def test_a_job_on_several_nodes_gets_so_many_if_the_cluster_has_them(saved, cluster, nodes_used):
    result = simulate(saved("id,duration,cpus,nodes\nwide,10,3,3\n"), nodes=[cluster])
    starts = [decision for decision in result.decisions if isinstance(decision, Place)]
    assert (len(starts), len({start.node for start in starts})) == (3, nodes_used)


@pytest.mark.parametrize("nodes", ["vc,node num\nA,1\nb,1\n", "Count,GPUs,Guaranteed to\n1,8,A\n1,8,b\n"])
def test_a_tenant_takes_its_own_nodes_back(saved, nodes):
    jobs = saved("id,submit,duration,gpus,queue,count\nborrower,0,900,8,b,2\nowner,5,10,8,A,1\n")
    queues = simulate(jobs, nodes=[str(saved(nodes, "nodes.csv"))]).summary.queues
    assert (queues["root.a"].waits.max, queues["root.b"].evictions) == (30, 1)
