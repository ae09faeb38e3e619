import pytest

from moorage.config.acl import parse_acl
from moorage.config.load import load_policy
from moorage.config.placement import Refused, place
from moorage.model.events import Submit
from tests.config.support.builders import partition_of, queue_states_of

QUEUES = "{name: leaf}, {name: rest}, {name: homes, parent: true}, {name: old}, {name: gone, parent: true}"
CREATE = "{name: provided, create: true}"
REST = "{name: fixed, value: rest}"


def queue_for(rules, queues=QUEUES, groups=("staff",), user="user1", **job):
    partition = partition_of(queues, partition=f"placementrules: [{rules}]")
    states = queue_states_of(partition, draining=("root.old", "root.gone"))
    return place(partition.rules, states, Submit("job", at=0, user=user, **job), groups)


PLACED = {
    "full path in any case": ("", {"queue": "ROOT.Leaf"}, "root.leaf"),
    "short name": ("", {"queue": "leaf"}, "root.leaf"),
    "new levels": (CREATE, {"queue": "root.x.y"}, "root.x.y"),
    "dots in a short name": (CREATE, {"queue": "x.y"}, "root.x_dot_y"),
    "user": ("{name: user, create: true}", {"user": "root.User"}, "root.root_dot_user"),
    "the user root": ("{name: user, create: true}", {"user": "root"}, "root.root"),
    "tag in any case": ("{name: tag, value: Team}", {"tags": {"TEAM": "Leaf"}}, "root.leaf"),
    "fixed dots are levels": ("{name: fixed, value: homes.a, create: true}", {}, "root.homes.a"),
    "fixed name that starts with root": ("{name: fixed, value: rootless, create: true}", {}, "root.rootless"),
    "parent rule": ("{name: user, create: true, parent: {name: fixed, value: homes}}", {}, "root.homes.user1"),
    "parent rule gives root": (
        "{name: user, create: true, parent: {name: tag, value: up}}",
        {"tags": {"up": "root"}},
        "root.user1",
    ),
    "full path skips the parent": ("{name: provided, parent: {name: user}}", {"queue": "root.leaf"}, "root.leaf"),
    "parent needs its own create": (f"{{name: user, create: true, parent: {{name: user}}}}, {REST}", {}, "root.rest"),
    "below a leaf": (f"{CREATE}, {REST}", {"queue": "root.leaf.x"}, "root.rest"),
    "a parent": (f"{CREATE}, {REST}", {"queue": "homes"}, "root.rest"),
    "draining": (f"{CREATE}, {REST}", {"queue": "old"}, "root.rest"),
    "recovery": (f"{CREATE}, {REST}", {"queue": "root.@Recovery@"}, "root.rest"),
    "below recovery": (f"{CREATE}, {REST}", {"queue": "root.@recovery@.x"}, "root.rest"),
    "fallback": ("", {"queues": "{name: default}", "queue": "missing"}, "root.default"),
}


@pytest.mark.parametrize(("rules", "job", "path"), PLACED.values(), ids=PLACED)
def test_placed(rules, job, path):
    assert queue_for(rules, **job) == path


REFUSED = {
    "each rule says why": (
        "{name: provided}, {name: tag, value: team}, {name: user}",
        {},
        r"names no queue \(rule `provided`\); .*no tag `team`.*; queue root.user1 does not exist",
    ),
    "bad queue name": (f"{CREATE}, {REST}", {"queue": "no!"}, "`no!` is not a queue name"),
    "empty level": (f"{CREATE}, {REST}", {"queue": "root..x"}, "is not a queue name"),
    "too deep": (CREATE, {"queue": "root" + ".x" * 101}, "at most 100 levels"),
    "bad user name": (REST, {"user": "a\x1b b"}, r"`a\\x1b b` is not a user name"),
    "parent rule gives a leaf": (
        f"{{name: user, create: true, parent: {{name: provided}}}}, {REST}",
        {"queue": "leaf"},
        "which is a leaf",
    ),
    "below a draining parent": (f"{CREATE}, {REST}", {"queue": "root.gone.x"}, "root.gone is draining"),
    "fallback is a parent": ("", {"queues": "{name: default, parent: true}"}, "root.default is a parent"),
}


@pytest.mark.parametrize(("rules", "job", "reason"), REFUSED.values(), ids=REFUSED)
def test_refused(rules, job, reason):
    with pytest.raises(Refused, match=reason):
        queue_for(rules, **job)


@pytest.mark.parametrize(
    ("written", "passes"),
    [
        ("", True),
        ("type: deny", False),
        ("users: [other, user1]", True),
        ("users: [other], groups: [staff]", True),
        ("type: Deny, groups: [staff]", False),
        ("type: deny, users: [other]", True),
        ("users: ['ser[[:digit:]]']", True),
        ("users: ['^ser']", False),
        ("users: [user.]", False),
        ("users: ['user.*', '9']", False),
        ("groups: ['^st']", True),
    ],
)
def test_filters(written, passes):
    path = queue_for(f"{{name: fixed, value: leaf, filter: {{{written}}}}}, {REST}")
    assert path == ("root.leaf" if passes else "root.rest")


def test_no_filter_pattern_can_stall_placement():
    rule = "{name: fixed, value: leaf, filter: {users: ['^(a+)+$']}}"
    assert queue_for(f"{rule}, {REST}", user="a" * 500 + "b") == "root.rest"


def test_grants_flow_down_and_reach_queues_that_are_yet_to_be_created():
    [partition] = load_policy(
        f"partitions: [{{placementrules: [{CREATE}], queues: "
        "[{name: dept, adminacl: ' ops', queues: [{name: a, submitacl: user1}, {name: b}]}]}]"
    ).partitions

    def admits(queue, *groups):
        try:
            return place(
                partition.rules, queue_states_of(partition), Submit("j", at=0, user="user1", queue=queue), groups
            )
        except Refused:
            return None

    paths = ["root.dept.a", "root.dept.b", "root.dept.new", "root.new"]
    assert [path for path in paths if admits(path)] == ["root.dept.a"]
    assert [path for path in paths if admits(path, "ops")] == paths[:3]


@pytest.mark.parametrize(
    ("text", "admitted"),
    [
        ("", ""),
        (" ", ""),
        ("*", "ab"),
        (" *", "ab"),
        ("nobody *", "ab"),
        ("system:serviceaccount:ci:a", "a"),
        (" system:masters", "b"),
        ("system:masters", ""),
        ("x,system:serviceaccount:ci:a  y,system:masters", "ab"),
        ("x,*", ""),
    ],
)
def test_access_lists(text, admitted):
    acl = parse_acl(text, warn=lambda _: None)
    people = {"a": ("system:serviceaccount:ci:a", ()), "b": ("b", ("staff", "system:masters"))}
    assert "".join(name for name, person in people.items() if acl.admits(*person)) == admitted
