import json
import pickle

import pytest

from moorage.config.load import ConfigError, check, checksum, default_policy, load_policy
from moorage.config.policy import Allowance, Properties, Rule
from moorage.config.properties import parse_duration
from moorage.model.resources import UNLIMITED, Limit
from tests.config.support.builders import partition_of, queues_of, text_of, walk
from tests.support import CASES, PROJECT, read_cases


def test_each_configuration_case_is_valid_or_not_as_expected():
    cases = read_cases("configs")
    verdicts = {case["name"]: all(problem.severity != "error" for problem in check(case["yaml"])) for case in cases}
    assert verdicts == {case["name"]: case["valid"] for case in cases}


def test_the_checksum_is_the_one_that_yunikorn_reports():
    text = read_cases("rest/workload")[0]["yaml"]
    reported = json.loads((CASES / "rest/config.json").read_text())["Checksum"]
    assert checksum(text) == checksum(f"{text}checksum: {reported}") == reported


def test_the_example_has_no_problems():
    assert check((PROJECT / "examples/queues.yaml").read_text()) == []


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "partitions: []", default_policy().text])
def test_a_file_without_partitions_is_the_built_in_configuration(text):
    assert load_policy(text) == default_policy()


@pytest.mark.parametrize(
    ("queues", "paths"),
    [
        ("[]", ["root"]),
        ("[{name: ROOT}]", ["root"]),
        ("[{name: Work}]", ["root", "root.work"]),
        ("[{name: root}, {name: 007}, {name: no}]", ["root", "root.root", "root.007", "root.no"]),
    ],
)
def test_there_is_always_one_root_and_names_are_lower_case(queues, paths):
    [partition] = load_policy(f"partitions: [{{queues: {queues}}}]").partitions
    assert [queue.path for queue in walk(partition.root)] == paths
    assert (partition.name, partition.rules, partition.root.is_leaf) == ("default", (Rule("provided"),), False)


def test_partition_settings():
    partition = partition_of(
        partition="name: gpu, preemption: {enabled: no, quotapreemptionenabled: 'True'}, usergroupresolver: {type: OS},"
        "nodesortpolicy: {type: BinPacking, resourceweights: {cpu: 2, memory: 0.5}}"
    )
    assert (partition.name, partition.preemption, partition.quota_preemption) == ("gpu", False, True)
    assert (partition.node_order, partition.node_weights) == ("binpacking", {"vcore": 2, "memory": 0.5})
    assert partition.resolver == "os"


def test_a_zero_max_forbids_and_a_zero_guarantee_is_none():
    queue = queues_of("{name: a, resources: {max: {nvidia.com/gpu: 0}, guaranteed: {vcore: 0}}}")["root.a"]
    assert (queue.max, queue.guaranteed) == (Limit({"nvidia.com/gpu": 0}), UNLIMITED)


def test_a_nested_queue_called_root_keeps_its_resources_and_cpu_is_vcore():
    assert queues_of("{name: root, resources: {max: {cpu: 500m}}}")["root.root"].max == Limit({"vcore": 500})


def test_limits_are_filed_by_name_in_file_order_and_the_partitions_are_roots():
    queues = queues_of(
        "{name: Big, limits: [{groups: [ops, dev], users: [u, u], maxapplications: 2},"
        " {groups: ['*'], maxresources: {vcore: 1}}]}",
        partition="limits: [{users: ['*'], maxapplications: 9}]",
    )
    assert queues["root"].user_limits == {"*": Allowance(max_jobs=9)}
    assert queues["root.big"].user_limits == {"u": Allowance(max_jobs=2)}
    assert list(queues["root.big"].group_limits) == ["ops", "dev", "*"]


def test_children_inherit_all_properties_but_fences_and_offsets():
    queues = queues_of(
        "{name: a, queues: [{name: b}], properties: {application.sort.policy: responsive, preemption.delay: 1m,"
        " application.sort.priority: disabled, quota.preemption.delay: 1h, priority.policy: fence,"
        " priority.offset: -5, preemption.policy: fence}}"
    )
    parent, child = queues["root.a"].properties, queues["root.a.b"].properties
    assert (parent.priority_fence, parent.priority_offset, parent.preemption_fence) == (True, -5, True)
    assert child == Properties(
        child.written, job_order="responsive", by_priority=False, preemption_delay=60, quota_preemption_delay=3600
    )


def test_disabled_preemption_is_inherited_until_a_queue_says_otherwise():
    queues = queues_of(
        "{name: a, queues: [{name: b}]}, {name: c, properties: {preemption.policy: default}}",
        root="properties: {preemption.policy: Disabled}",
    )
    assert [path for path, queue in queues.items() if not queue.properties.preemption_disabled] == ["root.c"]


def test_a_bad_property_falls_back_to_the_default_and_not_to_the_parent():
    queues = queues_of("{name: a, properties: {preemption.delay: 0s}}", root="properties: {preemption.delay: 5s}")
    assert queues["root.a"].properties.preemption_delay == 30


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("1h30m", 5400), ("1.5h", 5400), ("250ms", 0.25), ("0", 0)])
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "30", "-1s", "1d", "s", "1 s", "9999999h", "1s" * 1000])
def test_malformed_durations(text):
    with pytest.raises(ValueError, match="duration"):
        parse_duration(text)


def test_anchors_and_merges_with_the_own_key_and_then_the_first_source_winning():
    queues = queues_of(
        "&a {name: a, maxapplications: 1}, &b {name: b, maxapplications: 2, adminacl: u}, {<<: [*a, *b], name: c}"
    )
    assert (queues["root.c"].max_jobs, queues["root.c"].admin_acl.users) == (1, {"u"})


def test_a_file_saved_on_windows_and_typed_in_capitals_is_the_same_policy():
    clean = (PROJECT / "examples/queues.yaml").read_text()
    typed = "\ufeff" + clean.replace("\n", "\r\n").replace("submitacl", "submitACL").replace("vcore", "VCORE")
    assert load_policy(typed).partitions == load_policy(clean).partitions


def test_an_error_names_its_source_and_survives_a_process_boundary():
    with pytest.raises(ConfigError) as raised:
        load_policy(text_of("{name: a, parent: maybe}"), "queues.yaml")
    message = "queues.yaml, line 1: queue root.a: `parent` must be true or false"
    assert str(raised.value) == str(pickle.loads(pickle.dumps(raised.value))) == message
