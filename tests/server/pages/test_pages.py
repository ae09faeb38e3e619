"""The pages in a real browser."""

import re

from playwright.sync_api import expect

from moorage.runtime import whatif
from moorage.server.http.settings import Listen
from tests.server.support.harness import TWO_TEAMS, Server, config, gpu_node, job

MARKUP = "<img src=x onerror=alert(1)>\"'&{{7*7}}\x1b[31m"


def test_from_the_queues_to_why_a_job_waits_and_who_holds_the_gpus(page, busy):
    page.goto(busy.url)
    team_a = page.get_by_role("row", name="team-a")
    expect(team_a).to_contain_text(re.compile(r"2\s+of 4 max\s+2 guaranteed"))
    expect(page.get_by_role("img", name="GPU in use by queue over time").locator("path title")).to_have_text(
        ["root.team-b", "root.team-a"]
    )
    team_a.get_by_role("link", name="3", exact=True).click()
    expect(page.get_by_role("rowheader")).to_have_text(["later", "sweep"])

    page.get_by_role("link", name="sweep").click()
    lead = page.locator("main section").first
    expect(lead).to_contain_text("No node has room: it needs 1 GPU")
    expect(lead).to_contain_text("Should start in 9 min")

    page.get_by_role("link", name="node1").first.click()
    expect(page.locator(".socket h3")).to_have_text(["Socket 0", "Socket 1"])
    assert sorted(page.locator(".device a").all_inner_texts()) == ["sweep", "sweep", "train", "train"]

    page.get_by_role("link", name="Evictions").click()
    expect(page.locator("tbody tr")).to_contain_text(["to restore the guarantee of queue root.team-b"] * 2)
    page.goto(f"{busy.url}/jobs/lost")
    expect(page.locator("main section").first).to_contain_text("root.nowhere does not exist")


def test_on_a_large_cluster_a_job_shows_its_cause_at_once_and_then_its_expected_start(page, monkeypatch):
    monkeypatch.setattr(whatif, "_MAX_RECORDS_WITHOUT_FORK", 0)
    with Server() as server:
        server.apply(config(TWO_TEAMS), gpu_node("node1"), job("first", gpus=4, time_limit=600), job("second"))
        first_answer = server.request("/jobs/second").body.decode()
        assert "may use 4 GPUs" in first_answer and "Its expected start is being worked out." in first_answer
        page.goto(f"{server.url}/jobs/second")
        expect(page.locator("main section").first).to_contain_text("Should start in 10 min")


def test_searching_by_keyboard_gives_a_linkable_address(page, busy):
    page.goto(f"{busy.url}/jobs")
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Skip to content")).to_be_focused()
    page.keyboard.type("/user2")
    expect(page.get_by_role("rowheader")).to_have_text(["train"])
    expect(page).to_have_url(f"{busy.url}/jobs?search=user2")
    page.reload()
    for key in "/", "Tab", "Tab", "Tab", "Enter":
        page.keyboard.press(key)
    expect(page).to_have_url(f"{busy.url}/jobs/train")


def test_a_page_follows_the_scheduler_keeps_the_focus_and_says_when_it_is_cut_off(page):
    with Server() as server:
        page.goto(f"{server.url}/jobs")
        expect(page.locator(".empty")).to_contain_text("moorage run")
        server.apply(config(TWO_TEAMS), job("first"))
        page.get_by_role("link", name="first").focus()
        server.apply(gpu_node("node1"), job("second"))
        expect(page.locator("tbody .pill")).to_have_text(["Running", "Running"])
        expect(page.get_by_role("link", name="first")).to_be_focused()
    expect(page.get_by_text("Not connected")).to_be_visible()


def test_empty_states_and_both_themes(page, empty):
    for path, words in {
        "/": "No nodes yet",
        "/nodes": "Jobs wait until a node joins",
        "/evictions": "moorage config preview",
        "/jobs?search=x": "No job matches",
        "/jobs/x": "There is no job",
    }.items():
        page.goto(empty.url + path)
        expect(page.locator(".empty")).to_contain_text(words)

    def is_dark():
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0]) < 128

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_role("button", name="light and dark").press("Enter")
    page.reload()
    assert not is_dark()


def test_names_that_hold_markup_stay_text(page, busy):
    node = gpu_node(MARKUP) | {"labels": {MARKUP: MARKUP}}
    node["devices"][0]["id"] = MARKUP
    node["capacity"][MARKUP] = 1
    busy.apply(node, job(MARKUP, "root.team-b", priority=5) | {"tags": {"name": MARKUP}}, job("x", user=MARKUP))
    for section in "jobs", "nodes":
        page.goto(f"{busy.url}/{section}")
        assert page.locator("main img").count() == 0
        page.get_by_role("link", name="onerror").first.click()
        expect(page.locator("h1")).to_contain_text(MARKUP)
        assert page.locator("main img").count() == 0
    busy.apply(job("odd") | {"tasks": [{"resources": {MARKUP: 1}}]})
    page.goto(busy.url)
    expect(page.get_by_role("link", name="onerror")).to_be_visible()
    assert page.locator("main img").count() == 0


def test_a_browser_gives_the_token_as_a_password(browser, tmp_path):
    with Server(Listen(port=0, token_file=str(tmp_path / "token"))) as server:
        password = (tmp_path / "token").read_text().strip()
        with browser.new_context(http_credentials={"username": "", "password": password}) as context:
            page = context.new_page()
            page.goto(f"{server.url}/nodes")
            server.apply(gpu_node("node1"))
            expect(page.get_by_role("link", name="node1")).to_be_visible()


def test_an_unchanged_page_is_not_made_again(busy):
    version = busy.request("/").headers["ETag"]
    assert busy.request("/", If_None_Match=version).status == 304
    busy.apply(job("more"))
    assert busy.request("/", If_None_Match=version).status == 200


def test_each_partition_has_its_own_tree(page, empty):
    empty.apply(config(TWO_TEAMS + "  - {name: spare, queues: [{name: root, queues: [{name: only}]}]}"))
    page.goto(empty.url)
    page.get_by_role("link", name="spare").click()
    page.get_by_role("link", name="only").click()
    expect(page.locator("h1")).to_have_text("root.only")
    assert empty.get("/api/v1/queues")["total"] == 5


def test_many_queues_are_paged_and_drawn_as_the_largest_and_the_rest(empty):
    jobs = (job(f"job{n}", None, gpus=0.25) | {"tags": {"namespace": f"space{n}"}} for n in range(60))
    empty.apply(gpu_node("node1", gpus=16), *jobs)
    empty.apply(at=100)
    text = empty.request("/").body.decode()
    assert "1 to 50 of 61" in text
    assert text.count("<title>root.space") == 9
    assert "Other queues<b>1.75</b>" in text
    for path in "/?offset=50", "/?offset=999", "/queues/root.space3?seconds=900&resource=vcore", "/?resource=none":
        assert empty.request(path).status == 200
