"""The examples in the README and docs/ work, their links lead somewhere, and they leave out no option or field."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import get_args
from urllib.request import urlopen

import click
import pytest
import yaml
from msgspec.structs import fields

from moorage import load_policy, simulate
from moorage.cli.main import main
from moorage.model.codec import event_from
from moorage.model.decisions import Decision
from moorage.model.events import Event, GangSpec, TaskGroup
from moorage.model.topology import Claim, ClaimRequest, Container, Device, MatchAttribute, NumaNode
from tests.host.support.server import Server, describe_machine
from tests.support import PROJECT

PAGES = {
    str(path.relative_to(PROJECT)): path.read_text()
    for path in [*sorted(PROJECT.glob("*.md")), *sorted(PROJECT.glob("docs/*.md"))]
}
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
# These need a cluster, Slurm or root, or are the test run itself. Their `moorage` commands are still checked.
NOT_RUN = re.compile(r"\b(docker|helm|kubectl|sacct|sudo|curl|pytest|snapshot|scripts|benchmarks|shared/tools)\b")
DEFAULT_ADDRESS = "localhost:9080"


def blocks(language, unless=None):
    return [
        pytest.param(code, id=f"{name}:{text.count(chr(10), 0, block.start()) + 1}")
        for name, text in PAGES.items()
        for block in FENCE.finditer(text)
        if block[2] == language and (code := block[3]) and not (unless and unless.search(code))
    ]


def code_in(text):
    """Each line of code, and each span of it within the prose."""
    lines = [line for block in FENCE.finditer(text) for line in block[3].replace("\\\n", "").splitlines()]
    return lines + re.findall(r"`([^`]+)`", FENCE.sub("", text))


def commands(group=main, path="moorage"):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        yield f"{path} {name}", command
        if isinstance(command, click.Group):
            yield from commands(command, f"{path} {name}")


def options_of(command):
    return {name for option in command.params for name in option.opts + option.secondary_opts if name.startswith("--")}


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    """A server with GPUs, in a folder that has the files which the examples name."""
    folder = tmp_path_factory.mktemp("docs")
    (folder / "examples").symlink_to(PROJECT / "examples")
    (folder / "train.py").write_text("print('trained')")
    (folder / "sweep.sh").write_text("#!/bin/sh\necho swept")
    (folder / "sweep.sh").chmod(0o755)
    describe_machine(folder / "machine.xml", cpus=8, gpus=4)
    with closing(Server(folder)) as server:
        server.env |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "MOORAGE_LISTEN": "127.0.0.1:0"}
        yield server.start(cpus=8, gpus=4)


def run(box, *words):
    done = subprocess.run(words, env=box.env, cwd=box.folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def run_until_it_serves(box, line):
    env = box.env | {"MOORAGE_STATE_DIR": str(box.folder / "other-state")}
    words, output = shlex.split(line, comments=True), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(words, env=env, cwd=box.folder, text=True, **output) as server:
        try:
            assert any(printed.startswith("Serving") for printed in server.stdout)
        finally:
            server.terminate()
        assert server.wait() == 0


@pytest.mark.parametrize("code", blocks("sh", unless=NOT_RUN))
def test_shell_examples(box, code):
    for part in re.split(r"^(moorage .*\bserve\b.*)$", code, flags=re.MULTILINE):
        if re.search(r"\bserve\b", part):
            run_until_it_serves(box, part)
        else:
            run(box, "sh", "-ec", part)


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples(box, code):
    run(box, sys.executable, "-c", code)


def test_example_addresses_answer(box):
    paths = re.findall(rf"{DEFAULT_ADDRESS}(/[^\s'`]+)", "".join(PAGES.values()))
    assert paths
    for path in paths:
        with urlopen(box.url + path, timeout=60) as reply:
            assert reply.status == 200


@pytest.mark.parametrize("code", blocks("json"))
def test_example_events_are_accepted(code):
    events = [event_from(json.loads(line)) for line in re.split(r"\n(?=\{)", code)]
    summary = simulate(events).summary
    assert not summary.rejections
    assert not summary.refusals


@pytest.mark.parametrize("code", blocks("yaml"))
def test_yaml_examples(code):
    example = yaml.safe_load(code)
    if "limits" in example:
        example = {"partitions": [{"queues": [{"name": "team", **example}]}]}
    if "partitions" in example:
        assert load_policy(json.dumps(example)).partitions
    elif "metadata" in example:
        annotations = example["metadata"].get("annotations", {}).values()
        assert all(json.loads(text) for text in annotations if text.startswith("["))
    else:
        assert example.keys() <= yaml.safe_load((PROJECT / "deploy/helm/moorage/values.yaml").read_text()).keys()


def anchors_of(text):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCE.sub("", PAGES[page])):
        path, _, anchor = link.partition("#")
        target = (PROJECT / page).parent / path if path else PROJECT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target.read_text()), link


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if page.startswith("docs/") and f"({page})" not in PAGES["README.md"]] == []


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_and_options_that_are_named_exist(page):
    known = dict(commands())
    for code in code_in(PAGES[page]):
        for name, rest in re.findall(r"(?:^|[$(;] ?)(moorage (?:config )?[a-z]+)([^;)#]*)", code):
            assert name in known, code
            assert set(re.findall(r"--[a-z-]+", rest.partition(" -- ")[0])) <= options_of(known[name]), code


def test_every_command_and_option_is_documented():
    code = " ".join(line for text in PAGES.values() for line in code_in(text))
    words = set(re.findall(r"[\w-]+", code))
    missing = {name: {name.split()[-1], *options_of(command)} - words for name, command in commands()}
    assert {name: absent for name, absent in missing.items() if absent} == {}


@pytest.mark.parametrize("kind", [*get_args(Event), *get_args(Decision)], ids=lambda kind: kind.__name__)
def test_every_event_and_decision_is_documented_with_its_fields(kind):
    page = PAGES["docs/workloads.md"]
    section = page.partition("## Decisions")[2 if kind in get_args(Decision) else 0]
    [row] = re.findall(rf"^\| `{kind.__struct_config__.tag}` \|.*", section, re.MULTILINE)[:1]
    told = section if "[more]" in row else row
    assert [field.name for field in fields(kind) if field.name != "at" and f"`{field.name}`" not in told] == []


@pytest.mark.parametrize(
    "part", [TaskGroup, GangSpec, NumaNode, Device, Container, Claim, ClaimRequest, MatchAttribute]
)
def test_every_part_of_an_event_is_documented(part):
    told = PAGES["docs/workloads.md"] + PAGES["docs/devices.md"]
    assert [field.name for field in fields(part) if not re.search(f'[`"]{field.name}[`"]', told)] == []
