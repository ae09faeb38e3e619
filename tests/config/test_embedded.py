"""A queues.yaml inside a ConfigMap or Helm values."""

import json
from textwrap import indent

import pytest
import yaml

from moorage.config.load import ConfigError, check_file, load_file, load_policy
from tests.support import moorage

QUEUES = """partitions:
  - name: default

    queues:
      - name: root
        submitacl: '*'
        queues:
          - name: research
            parnet: true
"""
VALID = QUEUES.replace("parnet", "parent")


def config_map(queues, name="yunikorn-configs"):
    head = f"apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {name}\n"
    return f"{head}data:\n  log.level: INFO\n  queues.yaml: |\n{indent(queues, '    ')}"


def helm_values(queues):
    return f"# Ours\nreplicaCount: 1\nyunikornDefaults:\n  queues.yaml: |-\n{indent(queues, '    ')}\nother: 1\n"


def as_object(queues):
    return {"apiVersion": "v1", "data": {"queues.yaml": queues}, "kind": "ConfigMap"}


WRAPPERS = {
    "ConfigMap": config_map,
    "from Windows": lambda queues: "\ufeff" + config_map(queues).replace("\n", "\r\n"),
    "Helm values": helm_values,
    "values of a parent chart": lambda queues: "yunikorn:\n" + indent(helm_values(queues), "  "),
    "values of an old chart": lambda queues: "configuration: |\n" + indent(queues, "  "),
    "Argo CD": lambda queues: (
        "apiVersion: a/v1\nspec:\n  helm:\n    values: |\n" + indent(helm_values(queues), " " * 6)
    ),
    "among other objects": lambda queues: (
        f"apiVersion: v1\nkind: Namespace\n---\n{config_map(queues)}---\nkind: Role\n"
    ),
    "after the defaults": lambda queues: (
        config_map("partitions: []\n", "yunikorn-defaults") + "---\n" + config_map(queues)
    ),
    "in a list": lambda queues: "apiVersion: v1\nitems:\n-\n" + indent(config_map(queues), "  "),
    "quoted and folded": lambda queues: yaml.dump(as_object(queues), width=50),
    "JSON": lambda queues: json.dumps(as_object(queues), indent=2),
}


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "file.yaml").write_bytes(text.encode())
        return tmp_path / "file.yaml"

    return save


def line_of(word, text):
    return text[: text.index(word)].count("\n") + 1


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_the_queues_inside_are_read_and_errors_have_the_lines_of_the_file(saved, wrap):
    policy, warnings = load_file(saved(wrap(VALID)))
    assert (policy.partitions, warnings) == (load_policy(VALID).partitions, [])
    (problem,) = check_file(saved(wrap(QUEUES)))
    assert (problem.line, problem.queue) == (line_of("parnet", wrap(QUEUES)), "root.research")


def test_a_line_in_a_message_is_that_of_the_file_too(saved):
    text = config_map(VALID + "            parent: false\n")
    (problem,) = check_file(saved(text))
    assert problem.message.startswith(f"`parent` is already set on line {line_of('parent: true', text)};")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("apiVersion: v1\nkind: ConfigMap\ndata: {log.level: INFO}\n", "line 1: found no `queues.yaml`"),
        ("apiVersion: v1\nbinaryData: {queues.yaml.gz: H4sI}\n", "gunzip"),
        (config_map(VALID, "a") + "---\n" + config_map(QUEUES, "b"), r"several configurations \(lines 8, 25\)"),
        (config_map("partitions: [\n\tx"), "line 9: not YAML"),
        (config_map(VALID) + "---\n[", "line 18: not YAML"),
    ],
)
def test_a_file_without_one_readable_configuration_is_refused(saved, text, message):
    with pytest.raises(ConfigError, match=message):
        load_file(saved(text))


def test_the_commands_take_a_config_map_and_show_its_warnings(saved, tmp_path):
    text = config_map(QUEUES.replace("parnet: true", "properties: {colour: red}"))
    path, trace = saved(text), tmp_path / "jobs.csv"
    trace.write_text("id,duration,queue\na,1,research\n")
    line = line_of("colour", text)
    assert f"file.yaml:{line}: warning" in moorage("config", "check", path).stdout
    for words in ["simulate", trace, "--config", path], ["compare", trace, path, path]:
        run = moorage(*words)
        assert "root.research" in run.stdout
        assert f"line {line}: queue root.research: unknown property `colour`" in run.stderr
