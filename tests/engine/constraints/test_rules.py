"""The rules themselves, apart from the engine that applies them."""

from random import Random

import pytest

from moorage.engine.constraints import inter_task as inter_task_module
from moorage.engine.constraints.inter_task import InterTaskState
from moorage.engine.constraints.node_rules import exclusion, fit_key, preference, static_key
from moorage.model.codec import decoder, encoder
from moorage.model.constraints import (
    NODE_NAME,
    AllowedNodes,
    Constraints,
    Identity,
    NodeRules,
    Preference,
    Requirement,
    Taint,
    Toleration,
)
from moorage.model.events import SetNode
from tests.engine.support.constraints_reference import admits, random_constraints, random_node


def node(*taints, schedulable=True, **labels):
    return SetNode(at=0, id="n1", labels=labels, taints=taints, schedulable=schedulable)


def needs(key, operator, *values):
    return (Requirement(key, operator, frozenset(values)),)


EXCLUSIONS = {
    "no rules": (NodeRules(), node(), None),
    "cordon": (NodeRules(), node(schedulable=False), "cordoned"),
    "tolerated cordon": (NodeRules(tolerations=(Toleration(),)), node(schedulable=False), None),
    "taint": (NodeRules(), node(Taint("gpu", "true")), "taint gpu=true"),
    "other value": (NodeRules(tolerations=(Toleration("gpu", ""),)), node(Taint("gpu", "true")), "taint gpu=true"),
    "any value": (NodeRules(tolerations=(Toleration("gpu"),)), node(Taint("gpu", "true")), None),
    "other effect": (NodeRules(tolerations=(Toleration(effect="NoExecute"),)), node(Taint("gpu")), "taint gpu"),
    "soft taint": (NodeRules(), node(Taint("spot", effect="PreferNoSchedule")), None),
    "no terms": (NodeRules(affinity=()), node(), "node affinity"),
    "one of two terms": (NodeRules((needs("a", "Exists"), needs("b", "Exists"))), node(b=""), None),
    "NotIn without the label": (NodeRules((needs("a", "NotIn", "1"),)), node(), None),
    "Gt compares numbers": (NodeRules((needs("cores", "Gt", "9"),)), node(cores="010"), None),
    "Lt is strict": (NodeRules((needs("cores", "Lt", "8"),)), node(cores="8"), "node affinity"),
    "Gt on no integer": (NodeRules((needs("cores", "Gt", "1"),)), node(cores="1_0"), "node affinity"),
    "Gt past 64 bits": (NodeRules((needs("cores", "Gt", "1"),)), node(cores="9" * 19), "node affinity"),
    "name": (NodeRules((needs(NODE_NAME, "In", "n1"),)), node(), None),
    "storage": (NodeRules(storage=(AllowedNodes((needs("zone", "In", "a"),), "volume zone"),)), node(), "volume zone"),
}


@pytest.mark.parametrize(("rules", "site", "phrase"), EXCLUSIONS.values(), ids=EXCLUSIONS)
def test_exclusion(rules, site, phrase):
    assert exclusion(Constraints(nodes=rules), site) == phrase


def test_weights_add_up_and_a_soft_taint_outweighs_them():
    likes = (Preference(needs("ssd", "Exists"), 10), Preference(needs("near", "Exists"), 100))
    task = Constraints(nodes=NodeRules(preferred=likes))
    spot = Taint("spot", effect="PreferNoSchedule")
    best_first = [node(ssd="", near=""), node(near=""), node(ssd=""), node(), node(spot, ssd="", near=""), node(spot)]
    scores = [preference(task, site) for site in best_first]
    assert scores == sorted(set(scores), reverse=True)
    assert preference(None, node(spot)) < preference(Constraints(nodes=NodeRules(None, (Toleration(),))), node(spot))


def test_labels_split_shapes_but_not_the_cache_of_nodes():
    web, db = (Constraints(Identity(labels={"app": app})) for app in ("web", "db"))
    assert fit_key(web) != fit_key(db)
    assert static_key(web) is static_key(db) is fit_key(Constraints()) is None


def test_constraints_survive_a_recording():
    for task in map(random_constraints, map(Random, range(100))):
        copy = decoder(Constraints).decode(encoder.encode(task))
        assert (copy, hash(copy)) == (task, hash(task))


def open_nodes(inter_task, task, nodes):
    gate = inter_task.filter_for(task)
    return [name for name, site in nodes.items() if not gate or not gate(site)]


def compare(random, inter_task, probes, nodes, placed):
    pairs = [(task, nodes[name]) for task, name in placed]
    for task in random.sample(probes, 4):
        expected = [name for name, site in nodes.items() if admits(task, site, nodes.values(), pairs)]
        assert open_nodes(inter_task, task, nodes) == expected


def move_a_task(random, inter_task, kinds, nodes, placed):
    if random.random() < len(placed) / 12:
        task, name = placed.pop(random.randrange(len(placed)))
        inter_task.remove(task, nodes[name])
    else:
        placed.append((random.choice(kinds), random.choice(list(nodes))))
        inter_task.add(placed[-1][0], nodes[placed[-1][1]])


@pytest.mark.parametrize("seed", range(30))
def test_running_counts_agree_with_counting_afresh(seed, monkeypatch):
    if seed % 3 == 0:
        monkeypatch.setattr(inter_task_module, "MAX_QUERIES", 2)
        monkeypatch.setattr(inter_task_module, "MAX_LAYOUTS", 1)
    random, inter_task, nodes, placed = Random(seed), InterTaskState(), {}, []
    kinds = [random_constraints(random) for _ in range(12)]
    for _ in range(80):
        name, roll = f"n{random.randrange(6)}", random.random()
        if roll < 0.2 or len(nodes) < 3:
            nodes[name] = random_node(random, name)
            inter_task.set_node(nodes[name])
        elif roll < 0.25 and name in nodes:
            inter_task.remove_node(nodes.pop(name))
            placed = [pair for pair in placed if pair[1] != name]
        elif roll < 0.4:
            overlay, on_overlay = inter_task, list(placed)
            for step in range(8):
                overlay = overlay.overlay() if step % 4 == 0 else overlay
                move_a_task(random, overlay, kinds, nodes, on_overlay)
                compare(random, overlay, kinds, nodes, on_overlay)
        else:
            move_a_task(random, inter_task, kinds, nodes, placed)
        compare(random, inter_task, kinds, nodes, placed)


def test_every_task_whose_removal_opens_a_node_is_said_to_block():
    opened = 0
    for random in map(Random, range(300)):
        nodes = {name: random_node(random, name) for name in ("n1", "n2", "n3")}
        placed = [(random_constraints(random), random.choice(list(nodes.values()))) for _ in range(3)]
        inter_task, task = InterTaskState(), random_constraints(random)
        for site in nodes.values():
            inter_task.set_node(site)
        for pair in placed:
            inter_task.add(*pair)
        for other, site in placed:
            overlay = inter_task.overlay()
            overlay.remove(other, site)
            if site.id in set(open_nodes(overlay, task, nodes)) - set(open_nodes(inter_task, task, nodes)):
                opened += 1
                assert inter_task.blocks(task, other)
    assert opened > 50
