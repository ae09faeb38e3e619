import pytest

from moorage.config.dynamic import (
    GUARANTEE_TAG,
    MAX_JOBS_TAG,
    QUOTA_TAG,
    after_reload,
    amounts_tag,
    dynamic_queue,
    with_namespace_tags,
)
from moorage.model.resources import UNLIMITED, Limit
from tests.config.support.builders import queues_of

ROOT = """
properties: {preemption.policy: disabled, application.sort.policy: fair},
childtemplate: {maxapplications: 3, resources: {max: {vcore: 2}, guaranteed: {vcore: 1}},
properties: {application.sort.policy: responsive}}"""
QUEUES = queues_of(
    "{name: heir, parent: true, childtemplate: {}}, {name: own, parent: true, childtemplate: {maxapplications: 1}},"
    "{name: declared}",
    root=ROOT,
)
LEAF = dynamic_queue(QUEUES["root"], "leaf", is_leaf=True)


def bounds(queue):
    return queue.max, queue.guaranteed, queue.max_jobs


def test_a_leaf_copies_the_template_which_wins_over_what_it_inherits():
    assert (LEAF.path, *bounds(LEAF)) == ("root.leaf", Limit({"vcore": 2000}), Limit({"vcore": 1000}), 3)
    assert (LEAF.properties.job_order, LEAF.properties.preemption_disabled) == ("responsive", True)


def test_parents_hand_the_template_down_and_only_dynamic_leaves_are_bound_by_it():
    parent = dynamic_queue(QUEUES["root.heir"], "made", is_leaf=False)
    assert bounds(parent) == bounds(QUEUES["root.declared"]) == (UNLIMITED, UNLIMITED, 0)
    assert bounds(dynamic_queue(parent, "leaf", is_leaf=True)) == bounds(LEAF)


def test_the_nearest_template_replaces_the_others_whole():
    assert bounds(dynamic_queue(QUEUES["root.own"], "leaf", is_leaf=True)) == (UNLIMITED, UNLIMITED, 1)


def test_after_a_reload_a_leaf_keeps_its_copy_and_a_parent_has_the_new_template():
    root = queues_of(root="properties: {preemption.delay: 5s}, childtemplate: {maxapplications: 7}")["root"]
    leaf = after_reload(LEAF, root)
    assert bounds(leaf) == bounds(LEAF)
    assert leaf.properties.written == {"preemption.delay": "5s", "application.sort.policy": "responsive"}
    parent = dynamic_queue(QUEUES["root"], "made", is_leaf=False)
    assert after_reload(parent, root) == dynamic_queue(root, "made", is_leaf=False)


def test_a_quota_tag_replaces_the_max_and_clears_the_guarantee():
    tags = {QUOTA_TAG: '{"resources": {"vcore": {"value": 1500}, "memory": {"value": 1024}, "pods": {}}}'}
    tagged = with_namespace_tags(LEAF, tags)
    assert bounds(tagged) == (Limit.parse({"vcore": 1.5, "memory": "1Ki", "pods": 0}), UNLIMITED, 3)
    assert with_namespace_tags(tagged, tags) is tagged


def test_written_tags_read_back():
    amounts = Limit.parse({"vcore": "250m", "memory": "1Gi"})
    tags = {GUARANTEE_TAG: amounts_tag(amounts), MAX_JOBS_TAG: "8"}
    assert bounds(with_namespace_tags(LEAF, tags)) == (UNLIMITED, amounts, 8)


@pytest.mark.parametrize(
    "text", ["", "0", "-1", "six", "\ud800", "{}", '{"resources": {"vcore": {"value": -1}}}', '{"a":' + "[" * 100_000],
    ids=range(8),
)  # fmt: skip
def test_unreadable_tags_change_nothing(text):
    assert with_namespace_tags(LEAF, dict.fromkeys([QUOTA_TAG, GUARANTEE_TAG, MAX_JOBS_TAG], text)) is LEAF
