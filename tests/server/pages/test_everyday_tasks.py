"""What an operator does with the pages, in a real browser."""

import re

from playwright.sync_api import expect

from moorage.accounting import lookup
from moorage.server.api.client import Remote
from tests.server.support.harness import GPU, TWO_TEAMS, config, gpu_node, job
from tests.support.browser import assert_readable

LONG_QUEUE = "large-language-model-pretraining-and-evaluation-infrastructure"
NESTED = f"""
partitions:
  - queues:
      - name: root
        submitacl: '*'
        queues:
          - name: research
            resources: {{max: {{nvidia.com/gpu: 16}}}}
            queues:
              - {{name: {LONG_QUEUE}, resources: {{max: {{nvidia.com/gpu: 12}}}}}}
              - {{name: team10}}
              - {{name: team2}}
"""


def long_id(number):
    return f"machine-learning-platform/spark-{number}f3a9c0d1e2b4a5968778695a4b3c2d1e"


def model_node(name, model, gpus=4, **fields):
    node = gpu_node(name, gpus) | fields
    return node | {"devices": [device | {"model": model} for device in node["devices"]]}


def refresh(page):
    page.evaluate("refresh()")


def test_long_names_fit_both_widths_and_every_gpu_is_shown(page, empty):
    queue = f"root.research.{LONG_QUEUE}"
    node = model_node("ip-10-128-143-207.eu-central-1.compute.internal", "Tesla V100-SXM3-32GB", 16)
    node["devices"] = [
        each | {"id": f"GPU-{n}d0f4c1e-7a52-4b0e-9f37-5c1d2e3f4a5b"} for n, each in enumerate(node["devices"])
    ]
    user = "system:serviceaccount:machine-learning-platform:spark-operator"
    empty.apply(config(NESTED), node)
    empty.apply(job(long_id(0), queue, gpus=6, user=user), job(long_id(1), "root.research.team2", 10), at=10)
    empty.apply(job(long_id(2), queue, user=user), at=200_000)
    job_path = f"/jobs/{long_id(2).replace('/', '%2F')}"
    paths = "/", f"/queues/{queue}", f"/jobs?queue={queue}", job_path, job_path.replace("-2f", "-0f"), "/usage?by=job"
    assert_readable(page, empty.url, *paths, "/usage?by=queue", f"/nodes/{node['id']}", "/nodes")
    expect(page.locator(".device b")).to_have_text([f"GPU {number}" for number in range(16)])
    assert sorted(page.locator(".device a").all_inner_texts()) == [long_id(0)] * 6 + [long_id(1)] * 10

    page.goto(f"{empty.url}/queues/{queue}")
    expect(page.locator(".tile").first).to_contain_text(re.compile(r"6 of 6\s+Full: the maximum of\s+root.research is"))
    page.goto(empty.url)
    expect(page.get_by_role("rowheader")).to_have_text(["root", "research", LONG_QUEUE, "team2", "team10"])
    page.goto(f"{empty.url}/jobs?state=waiting")
    expect(page.locator("tbody tr")).to_contain_text(["queue root.research may use 16 GPUs"])


def test_nodes_say_where_gpus_are_free(page, empty):
    nodes = [model_node(f"node{n}", "V100M32" if n % 2 else "T4", labels={"zone": "West 1"}) for n in range(1, 31)]
    nodes[0]["devices"][3]["healthy"], nodes[1]["schedulable"] = False, False
    empty.apply(config(TWO_TEAMS), *nodes)
    empty.apply(job("whole", gpus=3, required_node="node3"), job("half", gpus=0.5, required_node="node5"))
    assert empty.get("/api/v1/gpus") == [
        {"model": "T4", "total": 60, "free": 56, "failed": 0, "nodes": 15, "nodes_by_free": {"0": 1, "4": 14}},
        {
            "model": "V100M32",
            "total": 60,
            "free": 55,
            "failed": 1,
            "nodes": 15,
            "nodes_by_free": {"1": 1, "3": 2, "4": 12},
        },
    ]
    for search, count in {"V100": 15, "model=v100m32": 15, "zone=west+1": 30, "t4+node1": 5, "model=v100": 0}.items():
        assert empty.get(f"/api/v1/nodes?search={search}")["total"] == count, search

    page.goto(f"{empty.url}/nodes")
    names = page.locator(".node h2")
    expect(names).to_have_text([f"node{n}" for n in range(1, 25)])
    expect(page.locator(".cells a")).to_have_count(30)
    expect(page.locator(".device.broken")).to_have_text(re.compile(r"GPU 3\s+Failed"))
    page.get_by_role("link", name="2 with 3").click()
    expect(names).to_have_text([f"node{n}" for n in (*range(7, 30, 2), 1, 5)])
    page.get_by_label("State").select_option("failed-gpu")
    expect(names).to_have_text(["node1"])
    page.goto(f"{empty.url}/nodes/node3")
    expect(page.locator(".cpus li")).to_have_text(re.compile(r"CPUs \d+: whole"))


def test_removing_one_filter_keeps_the_others(page, busy):
    page.goto(f"{busy.url}/jobs?queue=root.team-b")
    page.get_by_label("Search jobs").fill("later")
    page.get_by_label("State").select_option("waiting")
    page.get_by_role("link", name="Remove the filter on the queue").click()
    expect(page).to_have_url(f"{busy.url}/jobs?search=later&state=waiting")
    expect(page.get_by_role("rowheader")).to_have_text(["later"])


def test_rows_stay_under_the_pointer_and_a_selection_does_not_freeze_the_page(page, busy):
    page.goto(f"{busy.url}/jobs")
    page.get_by_role("link", name="train").hover()
    before = page.get_by_role("link", name="train").bounding_box()
    busy.apply(job("arrival"))
    refresh(page)
    expect(page.get_by_text("Rows stay while you point")).to_be_visible()
    assert page.get_by_role("link", name="train").bounding_box() == before

    page.get_by_role("link", name="train").select_text()
    page.mouse.move(0, 0)
    refresh(page)
    expect(page.get_by_role("rowheader").first).to_have_text("arrival")
    expect(page.get_by_text("Live", exact=True)).to_be_visible()
    assert page.evaluate("getSelection().toString()") == "train"


def test_a_page_says_when_its_subject_has_gone_or_the_configuration_is_refused(page, busy):
    page.goto(f"{busy.url}/nodes/node1")
    busy.apply({"type": "remove-node", "id": "node1"})
    refresh(page)
    expect(page.locator(".empty")).to_contain_text("There is no node")
    busy.runtime.warnings.append(lambda: ["queues.yaml, line 3: unknown key"])
    page.goto(busy.url)
    expect(page.get_by_role("alert")).to_contain_text("line 3: unknown key")


def test_empty_lists_and_bad_addresses_offer_a_way_back(page, busy):
    for path in "/jobs?state=waiting&offset=50", "/evictions?offset=50", "/nodes?offset=50", "/usage?offset=50":
        page.goto(busy.url + path)
        page.get_by_role("link", name="first page").click()
        expect(page).to_have_url(busy.url + re.sub("[?&]offset=50", "", path))
    page.goto(f"{busy.url}/evictions?job=later")
    page.get_by_role("link", name="Show all evictions").click()
    expect(page.locator("tbody tr")).to_have_count(2)
    for path, words in {
        "/jobs?offset=x": "`offset` must be a whole number from 0 to",
        "/nodes?sort=size": "`sort` must be one of",
        "/usage?period=soon": "is not a time or a period",
    }.items():
        page.goto(busy.url + path)
        expect(page.locator(".empty")).to_contain_text(words)


def test_usage_leads_from_a_user_to_the_jobs_and_downloads(page, busy):
    busy.apply(at=3620)
    page.goto(f"{busy.url}/usage")
    expect(page.get_by_role("rowheader")).to_have_text(["user1", "user2"])
    page.get_by_role("link", name="user2").click()
    expect(page.locator("tbody td[data-label=GPU-hours]")).to_have_text(["1.98"])
    link = page.get_by_role("link", name="CSV").get_attribute("href")
    assert busy.request(link).body.decode().splitlines()[1].startswith("train,,user2,root.team-b,1.983333,")
    assert f'"{GPU}":"2"' in busy.request("/usage.jsonl?user=user2").body.decode().splitlines()[-1]


def test_an_old_evictions_job_is_found_after_the_engine_has_forgotten_it(busy):
    busy.apply({"type": "cancel", "job": "train"}, at=200)
    busy.apply(at=300)
    busy.engine.partitions["default"].past.clear()
    assert busy.get("/api/v1/evictions")["items"][0]["for_job"] == "train"
    assert "Cancelled" in busy.request("/jobs/train").body.decode()
    assert busy.get("/api/v1/jobs/train/explanation")["state"] == "failed"
    assert [each["id"] for each in busy.get("/api/v1/jobs?offset=1&limit=2")["items"]] == ["sweep", "train"]


def test_a_search_of_a_long_history_goes_on_to_older_jobs(page, busy, monkeypatch):
    monkeypatch.setattr(lookup, "MAX_SEARCHED", 2)
    for at, name in enumerate(["train", "later", "sweep"], 200):
        busy.apply({"type": "cancel", "job": name}, at=at)
    page.goto(f"{busy.url}/jobs?search=train")
    expect(page.locator(".empty")).to_contain_text("No recent job matches")
    page.get_by_role("link", name="Search older jobs").click()
    expect(page.get_by_role("rowheader")).to_have_text(["train"])
    assert [each.id for each in Remote(busy.url).jobs(search="team").items] == ["sweep", "later", "train"]
