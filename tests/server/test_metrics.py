import json
import re
import socket
import subprocess
import time
from urllib.parse import urlencode, urlsplit
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

from moorage.server import metrics
from tests.server.support.harness import GPU, config, gpu_node, job
from tests.support import PROJECT
from tests.support.tools import tool

DASHBOARD = json.loads((PROJECT / "deploy/grafana/moorage.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


def scrape(server):
    families = text_string_to_metric_families(server.request("/metrics").body.decode())
    return {(s.name, *(value for _, value in sorted(s.labels.items()))): s.value for f in families for s in f.samples}


def namespaced(name):
    return job(name, queue=None) | {"tags": {"namespace": name}}


def test_waits_evictions_and_alignment_are_counted(busy):
    values = scrape(busy)
    assert values["moorage_evictions_total", "guarantee"] == 2
    assert [values["moorage_task_wait_seconds_bucket", bound] for bound in ("15", "60")] == [4, 5]
    assert values["moorage_task_wait_seconds_sum",] == 30
    assert values["moorage_queue_waiting_tasks", "root"] == 3
    assert values["moorage_numa_placements_total", "true"] + values["moorage_numa_placements_total", "false"] == 5
    assert values["yunikorn_root_team_a_queue_container", "released"] == 2


def test_fragmentation_is_what_is_free_on_partly_used_nodes(empty):
    empty.apply(gpu_node("node1"), gpu_node("node2"), namespaced("one"))
    assert scrape(empty)["moorage_fragmentation_ratio", GPU] == 3 / 7


def test_series_go_with_their_dynamic_queues(empty):
    empty.apply(gpu_node("node1"))
    before = scrape(empty).keys()
    empty.apply(*(namespaced(f"space{n}") for n in range(30)))
    assert ("yunikorn_queue_app", "root.space7", "accepted") in scrape(empty)
    empty.apply(*({"type": "cancel", "job": f"space{n}"} for n in range(30)))
    empty.apply(at=60)
    assert scrape(empty).keys() == before
    assert len(empty.observer.counters.queues) == 1


def test_configured_queues_come_first_within_the_limit(empty, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_QUEUES", 5)
    empty.apply(*(namespaced(f"space{n}") for n in range(30)))
    empty.apply(config("partitions: [{queues: [{name: root, queues: [{name: declared}]}]}]"))
    queues = {key[1] for key in scrape(empty) if key[0] == "moorage_queue_waiting_tasks"}
    assert len(queues) == 5
    assert "root.declared" in queues


def test_each_query_of_the_dashboard_names_metrics_that_we_emit(busy):
    emitted = {key[0] for key in scrape(busy)}
    for query in QUERIES + [each["query"] for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]:
        named = set(re.findall(r"\b(?:yunikorn|moorage|process)_\w+", query))
        assert named and named <= emitted, query


def test_a_real_prometheus_scrapes_us_and_answers_the_dashboard(busy, tmp_path):
    target = {"job_name": "moorage", "static_configs": [{"targets": [urlsplit(busy.url).netloc]}]}
    settings = {"global": {"scrape_interval": "1s"}, "scrape_configs": [target]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(settings))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def answer(query):
        for variable, value in {"$resource": GPU, "$queue": ".+", "$__rate_interval": "1m"}.items():
            query = query.replace(variable, value)
        with build_opener(ProxyHandler({})).open(
            f"http://{address}/api/v1/query?{urlencode({'query': query})}"
        ) as reply:
            return json.load(reply)["data"]["result"]

    def has_scraped_twice():
        try:
            return answer("sum_over_time(up[2m]) >= 2")
        except OSError:
            return False

    words = [tool("prometheus"), f"--web.listen-address={address}", "--log.level=error"]
    with subprocess.Popen(words, cwd=tmp_path) as prometheus:
        try:
            while not has_scraped_twice():
                assert prometheus.poll() is None
                time.sleep(0.2)
            assert [query for query in QUERIES if not answer(query)] == []
            assert answer('moorage_evictions_total{cause="guarantee"}')[0]["value"][1] == "2"
        finally:
            prometheus.kill()
