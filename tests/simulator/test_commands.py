import json
import os
import pty
import re
import signal
import subprocess
import sys
import urllib.request
from html.parser import HTMLParser

import pytest
from msgspec.structs import replace

from moorage.model.codec import encoder
from tests.simulator.support.workloads import config, job, node, queues
from tests.support import MOORAGE, PROJECT, moorage

EXAMPLES = PROJECT / "examples/traces"
PREEMPTION = [config(queues(a=0, b=1)), node(), job("x", duration=100), job("y", at=1, queue="root.b", duration=10)]
UNSAFE_NAME = "<script>alert(1)</script>\x1b[2J$^$"


@pytest.fixture
def saved(tmp_path):
    def save(events):
        (tmp_path / "workload.jsonl").write_bytes(encoder.encode_lines(events))
        return tmp_path / "workload.jsonl"

    return save


def output_of(*words):
    run = moorage(*words)
    assert (run.returncode, run.stderr) == (0, "")
    return run.stdout


def test_long_lists_are_cut_and_say_how_much_is_left_out(saved):
    misplaced = [job(f"stray{number}", queue=f"root.none{number}") for number in range(8)]
    bad_configs = [config(f"partitions: {number}", at=1) for number in range(7)]
    workload = saved([config(queues(a=0)), node(), job("x", count=40, duration=1), *misplaced, *bad_configs])
    summary, history = output_of("simulate", workload), output_of("simulate", workload, "--why", "x")
    assert "Rejected 3 more for other reasons" in summary
    assert "Refused 2 more" in summary
    assert len(history.splitlines()) == 25
    assert re.fullmatch(r"\.\.\. \d+ more, which --json lists", history.splitlines()[12])


def test_the_summary_and_the_decision_log(saved, tmp_path):
    lines = output_of("simulate", saved(PREEMPTION), "--decisions", tmp_path / "log").splitlines()
    assert lines[0].endswith("2 jobs over 2.4 min, on 1 CPU")
    assert re.split(r"\s\s+", lines[3]) == ["root.a", "1", *["10 s"] * 4, "1", "70.9%", "22.0%", "0.93 CPUs"]
    log = list(map(json.loads, (tmp_path / "log").read_text().splitlines()))
    assert log[1] == {"type": "place", "at": 0, "job": "x", "task": "x-0", "node": "n1"}
    assert log[-1] == {"type": "finish", "at": 141, "job": "x", "task": "x-0", "node": "n1"}


@pytest.mark.parametrize(
    ("name", "jobs"), [("workload.jsonl", 5), ("cluster.swf", 29), ("sacct.txt", 5), ("jobs.csv", 120)]
)
def test_each_example_runs_to_its_end(name, jobs):
    total = json.loads(output_of("simulate", EXAMPLES / name, "--json"))["total"]
    assert (total["jobs"], total["running"], total["waiting"]) == (jobs, 0, 0)


def test_rows_that_are_left_out_are_explained():
    assert "Left out 1 row (line 3): the row is a step" in output_of("simulate", EXAMPLES / "sacct.txt")


def test_a_plain_run_imports_nothing_heavy(saved):
    run = subprocess.run(
        [sys.executable, "-X", "importtime", *MOORAGE[1:], "simulate", saved(PREEMPTION)],
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "moorage.engine.engine" in imported
    assert not imported & {"numpy", "rich", "asyncio", "aiohttp", "matplotlib", "charset_normalizer", "fractions"}


def test_why_gives_the_whole_history(saved):
    history = json.loads(output_of("simulate", saved(PREEMPTION), "--why", "x", "--json"))
    assert [entry["at"] for entry in history["history"]] == [0, 0, 31, 31, 41, 141]
    assert "root.b" in history["history"][2]["what"]
    assert "needs 1 CPU" in history["history"][3]["what"]


def test_why_explains_a_job_that_still_waits(saved):
    history, _, present = output_of("simulate", saved(PREEMPTION), "--why", "y", "--until", 20).partition("At 20 s:")
    assert "Accepted into root.b" in history
    assert "needs 1 CPU" in present


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--why", "z"], "has no job `z`"),
        (["--why", "y", "--until", "0"], "after --until"),
        (["--until", "nan"], "from 0 to"),
        (["--until", "soon"], "such as 36h"),
        (["--decisions", "-"], "/dev/stdout"),
        (["--listen", "127.0.0.1:0"], "needs --serve"),
        (["--decisions", "workload.jsonl"], "would be overwritten"),
        (["--report", "missing/out.html"], "no directory"),
        (["--config", "workload.jsonl"], "workload.jsonl, line"),
    ],
)
def test_misuse_gets_a_clear_error_and_harms_nothing(saved, tmp_path, words, message):
    run = moorage("simulate", saved(PREEMPTION), *words, cwd=tmp_path)
    assert run.returncode
    assert message in run.stderr
    assert "Traceback" not in run.stderr
    assert (tmp_path / "workload.jsonl").read_bytes() == encoder.encode_lines(PREEMPTION)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href")) and value[0] != "#"]

    def handle_data(self, data):
        self.text += data


def test_compare_sets_two_configurations_side_by_side(saved, tmp_path):
    (tmp_path / "a.yaml").write_text(queues(a=0, b=0))
    (tmp_path / "b.yaml").write_text(queues(a=0, b=1))
    words = ["compare", saved(PREEMPTION), tmp_path / "a.yaml", tmp_path / "b.yaml"]
    assert re.search(r"root\.b +gains +1 +99 s -> 30 s", output_of(*words, "--report", tmp_path / "out.html"))
    assert [run["total"]["evictions"] for run in json.loads(output_of(*words, "--json")).values()] == [0, 1]
    page = Page(tmp_path / "out.html")
    assert (page.tags.count("svg"), page.links) == (8, [])
    assert all(title in page.text for title in ("Use of CPU cores", "Waits", "Evictions", "Fragmentation"))
    assert f"B ({tmp_path}/b.yaml) is better for root.b; worse for root.a" in page.text
    assert "Every node was either full or unused" in page.text


def test_compare_takes_two_clusters_in_place_of_the_workloads_own(saved, tmp_path):
    workload = saved([node(cores=9), job("x", count=2, duration=10)])
    (tmp_path / "nodes.csv").write_text("count,cpus\n2,1\n")
    a, b = json.loads(output_of("compare", workload, "1xcpus=1", tmp_path / "nodes.csv", "--json")).values()
    assert (a["name"], a["total"]["job_waits"]["max"], b["total"]["job_waits"]["max"]) == ("1xcpus=1", 10, 0)
    assert (b["capacity"], b["changes"]["root.a"]) == ({"vcore": 2}, "gains")


def test_a_plot_of_a_nearly_idle_cluster_fits_its_data(saved, tmp_path):
    output_of("simulate", saved([node(cores=5000), job("x", cores=10, duration=9)]), "--report", tmp_path / "out.html")
    assert "use peaks at 0.2% of it" in Page(tmp_path / "out.html").text


def test_names_stay_text_in_the_terminal_and_in_the_report(saved, tmp_path):
    resources = job("x").tasks[0].resources.parse({UNSAFE_NAME: 1})
    oversized = replace(job(UNSAFE_NAME), tasks=[replace(job("x").tasks[0], resources=resources, count=2)])
    workload = saved([replace(node(UNSAFE_NAME), capacity=resources), oversized])
    for words in (["--report", tmp_path / "out.html"], ["--why", UNSAFE_NAME]):
        printed = output_of("simulate", workload, *words)
        assert "\x1b" not in printed
        assert r"\x1b[2J" in printed
    page = Page(tmp_path / "out.html")
    assert "script" not in page.tags
    assert UNSAFE_NAME in page.text


def test_a_report_of_nothing(saved, tmp_path):
    output_of("simulate", saved([node()]), "--report", tmp_path / "out.html")
    assert "No task was evicted" in Page(tmp_path / "out.html").text


def test_a_long_run_shows_its_progress_on_a_terminal(saved):
    program = "from moorage.cli import main, replay_common; replay_common.SECONDS_BEFORE_PROGRESS = 0; main.main()"
    ours, theirs = pty.openpty()
    words = [sys.executable, "-c", program, "simulate", saved(PREEMPTION)]
    run = subprocess.run(words, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    assert b"root.a" in run.stdout
    assert re.search(rb"workload\.jsonl.*%", os.read(ours, 10_000))
    os.close(ours)
    os.close(theirs)


def test_until_takes_a_unit(saved):
    assert "At 18 s:" in output_of("simulate", saved(PREEMPTION), "--why", "y", "--until", "0.3min")


def test_serve_shows_the_state_at_until(saved):
    words = [*MOORAGE, "simulate", saved(PREEMPTION), "--until", "35", "--serve", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://\S+", server.stderr.readline())[0].rstrip("/")
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            (only,) = json.load(opener.open(f"{url}/ws/v1/partition/default/nodes"))
            assert [allocation["applicationId"] for allocation in only["allocations"]] == ["y"]
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0
