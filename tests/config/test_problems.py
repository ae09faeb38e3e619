import pytest

from moorage.config.load import ConfigError, load_policy
from tests.config.support.builders import said, text_of


def queue(settings, children=""):
    return text_of(f"{{name: a, {settings}, queues: [{children}]}}")


def rules(listed):
    queues = "{name: leaf}, {name: homes, parent: true}, {name: dept, queues: [{name: team}]}"
    return text_of(queues, partition=f"placementrules: [{listed}]")


def limits(listed, below=""):
    return queue(f"limits: [{listed}]", f"{{name: b, queues: [{{name: c, limits: [{below}]}}]}}")


ERRORS = [
    (queue("resources: {guarenteed: {vcore: 1}}"), "unknown key `guarenteed`; did you mean `guaranteed`?"),
    (queue("name: b"), "`name` is already set on line 1"),
    (queue("Name: b"), "`name` is set twice"),
    (queue("resources: 4"), "`resources` must be a mapping"),
    (queue("submitacl: [u]"), "`submitacl` must be one value"),
    (queue("submitacl: ' ops dev'"), "more than two fields"),
    (queue("properties: {a: {b: c}}"), "`a` must be one value"),
    (queue("maxapplications: 2.5"), "write a whole number"),
    (queue(f"maxapplications: {2**64}"), "fits in 64 bits"),
    (queue("resources: {max: {cpu: 1, vcore: 1}}"), "names vcore twice"),
    (queue("resources: {max: {vcore: 1E}}"), "too large"),
    (queue("resources: {max: {vcore: }}"), "not a quantity"),
    (queue("resources: {max: {vcore: 1}, guaranteed: {vcore: 2}}"), "above the max (vcore 2 > 1)"),
    (queue("resources: {max: {vcore: 1}}", "{name: b, resources: {guaranteed: {vcore: 2}}}"), "more than its max"),
    (queue("resources: {max: {vcore: 1}}", "{name: b, resources: {max: {vcore: 2}}}"), "above that of an ancestor"),
    (queue("maxapplications: 2", "{name: b}"), "must set 1 to 2"),
    (queue("maxapplications: 2, limits: [{users: [u], maxapplications: 3}]"), "above the queue's 2"),
    (text_of("{name: '@recovery@'}"), "kept for jobs"),
    (text_of("{name: a}, {name: A}"), "two children are called"),
    (text_of(root="resources: {max: {vcore: 1}}"), "takes no `max`"),
    (text_of(partition="nodesortpolicy: {resourceweights: {vcore: nan}}"), "the weight of `vcore`"),
    (text_of(partition="nodesortpolicy: binpack"), "did you mean `binpacking`?"),
    ("partitions: [{name: default}]", "has no `queues`"),
    ("just words", "must be a mapping"),
    (limits("{maxapplications: 1}"), "applies to nobody"),
    (limits("{users: [u], maxresources: {}}"), "limits nothing"),
    (limits("{users: [u], maxapplications: 1, maxresources: {vcore: 0}}"), "only zeros"),
    (limits("{users: ['*', u], maxapplications: 1}"), "put `*` last"),
    (limits("{groups: ['*'], maxapplications: 1}"), "needs a named group"),
    (limits("{users: ['*'], maxapplications: 1}, {users: ['*'], maxapplications: 1}"), "merge the two"),
    (limits("{users: ['*'], maxapplications: 1}", "{users: ['*'], maxapplications: 2}"), "of 1 to 1"),
    (limits("{users: ['*'], maxresources: {vcore: 1}}", "{users: [u], maxresources: {vcore: 2}}"), "that of `*`"),
    (rules("{name: tag}"), "needs a `value`"),
    (rules("{name: fixed}"), "needs a `value`"),
    (rules("{name: fixed, value: 'a b', create: true}"), "not a queue name"),
    (rules("{name: fixed, value: nowhere}"), "not declared"),
    (rules("{name: fixed, value: root}"), "is a parent"),
    (rules("{name: fixed, value: '@recovery@', create: true}"), "kept for jobs"),
    (rules("{name: fixed, value: root.leaf, parent: {name: user}}"), "can have no `parent`"),
    (rules("{name: user, create: true, parent: {name: fixed, value: leaf}}"), "which is a leaf"),
    (rules("{name: user, filter: {users: ['(?=a)']}}"), "not a regular expression"),
]

WARNINGS = [
    (queue("properties: {preemption.dealy: 5s}"), "did you mean `preemption.delay`?"),
    (queue("properties: {preemption.delay: 5}"), "with its unit"),
    (queue("properties: {priority.offset: 2147483648}"), "32 bits"),
    (queue("properties: {application.sort.policy: fiar}"), "did you mean `fair`?"),
    (queue("properties: {application.sort.policy: stateaware}"), "means `fifo`"),
    (queue("properties: {application.unschedasks.backoff: 5}"), "has no effect"),
    (queue("properties: {quota.preemption.delay: 1m}"), "quotapreemptionenabled"),
    (queue("properties: {application.sort.policy: fair}", "{name: b, properties: {application.sort.policy: fifo}}"),
     "only leaves"),
    (queue("childtemplate: {maxapplications: 1}"), "no effect on a leaf"),
    (queue("parent: true, childtemplate: {maxapplications: 1}"), "`create: true`"),
    (queue("parent: false", "{name: b}"), "`parent: false` has no effect"),
    (queue("resources: {max: {nvidia.com/gpu: 0}}"), "YuniKorn would read it as no max"),
    (queue("resources: {guaranteed: {vcore: 0}}"), "only zeros"),
    (queue("resources: {max: {memory: 4096}}"), "add Mi or Gi"),
    (queue("resources: {max: {cpu: 4}}"), "read as `vcore`"),
    (queue("resources: {max: {vcores: 4}}"), "did you mean `vcore`?"),
    (queue("resources: {max: {gpu: 4}}"), "did you mean `nvidia.com/gpu`?"),
    (queue("adminacl: 'u, v'"), "a list of groups"),
    (queue("adminacl: 'u,*'"), "write it alone"),
    (queue("adminacl: 9lives"), "it is ignored"),
    (queue("submitacl: u"), "already admits everybody"),
    (text_of(partition="usergroupresolver: {type: ldpa}"), "did you mean `ldap`?"),
    (text_of(partition="nodesortpolicy: {resourceweights: {vcore: 0}}"), "every weight at 0"),
    (text_of() + "\n---\npartitions: []", "only the first YAML document"),
    ("partitions: [{queues: [{name: root}]}]", "no ACL admits anybody"),
    (rules("{name: fixed, value: leaf}, {name: user}"), "takes all its jobs first"),
    (rules("{name: user}, {name: user}"), "takes all its jobs first"),
    (rules("{name: fixed, value: dept}"), "has children"),
    (rules("{name: user, value: x}"), "`value` has no effect"),
    (rules("{name: user, filter: {type: deny}}"), "denies everybody"),
    (rules("{name: user, filter: {users: [u, 'v.*']}}"), "alone in its list"),
]  # fmt: skip


@pytest.mark.parametrize(("text", "words"), ERRORS, ids=[words for _, words in ERRORS])
def test_one_mistake_is_one_error_with_its_fix(text, words):
    [message] = said(text, "error")
    assert words in message


@pytest.mark.parametrize(("text", "words"), WARNINGS, ids=[words for _, words in WARNINGS])
def test_what_has_no_effect_loads_with_a_warning(text, words):
    [message] = said(text, "warning")
    assert words in message
    assert load_policy(text).text == text


def test_every_error_is_listed_with_its_line_and_queue():
    text = """\
partitions:
  - placementrules:
      - name: lottery
    queues:
      - name: dept
        resources:
          max: {vcore: 4}
          guarenteed:
            vcore: 1
        queues:
          - name: team
            resources:
              max:
                vcore: 5
                memory: 4GB
"""
    with pytest.raises(ConfigError) as raised:
        load_policy(text)
    places = [(problem.line, problem.queue) for problem in raised.value.problems]
    assert places == [(3, None), (8, "root.dept"), (13, "root.dept.team"), (15, "root.dept.team")]
