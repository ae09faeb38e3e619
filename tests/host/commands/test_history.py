"""The history of a live host: `moorage usage`, and the pages in a real browser."""

import csv
import json
import os
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.host.support.queues import PREEMPTING
from tests.support import eventually, require
from tests.support.browser import assert_readable

NAME = "=llama-70b-finetune-lr3e-4-warmup2000-bs1024-seed17"


def usage(server, *words):
    finished = server.cli("usage", "--json", *words)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


def decisions_of(server, recording):
    assert server.cli("simulate", recording, "--decisions", "decided").returncode == 0
    return list(map(json.loads, (server.folder / "decided").read_text().splitlines()))


def test_usage_equals_the_decision_logs_across_a_preemption_and_a_crash(server):
    server.start("--record", server.folder / "first.jsonl", cpus=2, config=PREEMPTING)
    victim = server.hold("victim", cpus=2, name=NAME)
    server.until(victim, "running")
    server.client.wait(server.submit("sleep 0.2", cpus=2, queue="b"))
    eventually(lambda: server.client.job(victim).tasks[0].starts == 2)
    usage(server)
    eventually(lambda: [each["type"] for each in decisions_of(server, "first.jsonl")].count("place") == 3)
    server.kill()
    server.start("--record", server.folder / "second.jsonl", cpus=2, config=PREEMPTING)
    server.open("victim")
    server.client.wait(victim)
    report = usage(server, "--by", "job")
    rows = list(csv.DictReader(server.cli("usage", "--by", "job", "--csv", "--server", server.url).stdout.splitlines()))
    assert server.cli("usage", "--trace", "trace.jsonl").returncode == 0
    server.stop()

    first, second = decisions_of(server, "first.jsonl"), decisions_of(server, "second.jsonl")
    placed, granted, again = (each["at"] for each in first if each["type"] == "place")
    [owner_end], [victim_end] = ([each["at"] for each in log if each["type"] == "finish"] for log in (first, second))
    seconds = {row["job"]: row["cpu_hours"] * 1800 for row in report["rows"]}
    # The history has the moment at which a process stopped, and the log the one at which the server heard of it.
    assert seconds == pytest.approx({"1": granted - placed + victim_end - again, "2": owner_end - granted}, abs=0.25)
    assert report["total"]["lost_cpu_hours"] * 1800 == pytest.approx(granted - placed, abs=0.25)
    assert (report["total"]["starts"], report["total"]["evictions"], len(report["gaps"])) == (3, 1, 1)
    assert {row["name"] for row in rows} == {f"'{NAME}", ""}
    assert json.loads(server.cli("simulate", "trace.jsonl", "--json").stdout)["total"]["jobs"] == 2


def test_the_pages_remember_across_a_restart(server, page):
    server.start(cpus=8, gpus=4)
    array = server.submit("[ $MOORAGE_TASK_INDEX != 13 ] || exit 7", count=20, name=NAME)
    cancelled, long = server.hold("never"), server.hold("gate", gpus=1)
    follower = server.submit("true", after=[long])
    server.client.cancel(cancelled)
    server.client.wait(array), server.client.wait(cancelled), server.until(long, "running")
    server.restart()

    page.goto(f"{server.url}/jobs?search=llama")
    expect(page.locator("tbody tr")).to_contain_text(["19 completed, 1 failed"])
    page.get_by_label("Search jobs").fill("")
    for state, job in ("failed", array), ("cancelled", cancelled), ("waiting", follower):
        page.get_by_label("State").select_option(state)
        expect(page.locator("tbody th a")).to_have_text([str(job)])
    page.goto(f"{server.url}/jobs/{array}")
    expect(page.locator("tbody tr").first).to_contain_text(f"{array}-13")
    expect(page.locator("tbody td[data-label='Exit status']").first).to_have_text("7")
    expect(page.locator(".facts")).to_contain_text("Peak memory")
    page.goto(f"{server.url}/jobs/{follower}")
    expect(page.locator(".cause")).to_contain_text(f"job {long}")
    shown = page.request.get(f"{server.url}/api/v1/jobs/{long}").json()
    assert shown["started"] == pytest.approx(server.job(long).started, abs=0.01)
    assert_readable(page, server.url, "/", "/jobs", f"/jobs/{array}", "/nodes", "/usage?by=job", "/evictions")

    page.evaluate(
        "void (window.realTimeout = setTimeout, setTimeout = (f, ms) => realTimeout(f, ms > 2000 ? 300 : ms))"
    )
    server.process.send_signal(signal.SIGSTOP)
    try:
        page.evaluate("void refresh()")
        expect(page.get_by_text("Not connected")).to_be_visible()
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(page.get_by_text("Live", exact=True)).to_be_visible()


def test_a_refused_configuration_is_shown(server, page):
    server.start(cpus=2, config=PREEMPTING)
    page.goto(server.url)
    (server.folder / "queues.yaml").write_text(PREEMPTING.replace("guaranteed", "guaranted"))
    expect(page.get_by_role("alert")).to_contain_text("guaranted")


def test_what_the_first_release_stored_is_brought_in_once(server):
    require(os.geteuid() == 0, "root, who owns the stored jobs")
    server.state.mkdir()
    with closing(sqlite3.connect(server.state / "jobs.sqlite")) as database:
        script = (Path(__file__).parents[1] / "support/version_1.sql").read_text()
        database.executescript(script + "DELETE FROM jobs WHERE id > 1;")
    server.start("--keep-days", 36_500, "--history-days", 36_500, cpus=2)
    job = server.job(1)
    for _ in range(2):
        (row,) = usage(server, "--period", "2023", "--by", "job")["rows"]
        assert (row["job"], row["name"], row["user"], row["starts"]) == ("1", "first", "root", 1)
        assert row["memory_gib_hours"] * 3600 == pytest.approx(job.ended - job.started, abs=0.002)
        server.restart()


def test_a_private_server_records_and_answers(server):
    try:
        assert server.cli("run", "--", "sleep", "0.1").returncode == 0
        _, _, headings, row, total = server.cli("usage", "--by", "queue").stdout.splitlines()
        assert (headings.split()[:3], row.split()[0], total.split()[4]) == (
            ["QUEUE", "GPU", "HOURS"],
            "root.default",
            "1",
        )
        assert server.cli("usage", "--period", "2020").stdout.startswith("Nothing ran from 2020-01-01 00:00 to 2021")
    finally:
        server.start()  # The private one exits.
