"""Coverage-guided fuzzing of what reads a configuration. It needs `pip install atheris`.

python -m tests.fuzz.config TARGET -max_total_time=60 -rss_limit_mb=1024 -timeout=5 [CORPUS_FOLDER]
"""

import json
import sys
from contextlib import suppress

import atheris

from tests.fuzz.edits import edited

with atheris.instrument_imports(include=["moorage"]):
    import moorage.config.document  # noqa: F401  The loader imports it late, and it must be instrumented.
    from moorage.config.acl import parse_acl
    from moorage.config.load import ConfigError, check, load_policy
    from moorage.config.properties import parse_duration
    from moorage.model.quantity import format_quantity, largest_amount, parse_quantity
    from moorage.model.text.durations import read_duration

LEAF = {
    "name": "a",
    "submitacl": "user1,user2 dev",
    "adminacl": " ops",
    "resources": {"max": {"vcore": "1500m", "memory": "4Gi"}},
    "properties": {"preemption.delay": "1h30m", "quota.preemption.delay": "1.5s", "priority.offset": "-1"},
    "limits": [{"users": ["user1"], "maxapplications": 2}],
}
RULE = {"name": "tag", "value": "namespace", "filter": {"users": ["user.*"]}, "parent": {"name": "user"}}
SAMPLE = {"partitions": [{"name": "default", "placementrules": [RULE], "queues": [{"name": "root", "queues": [LEAF]}]}]}


def quantity(text):
    for resource in ("vcore", "memory"):
        try:
            amount = parse_quantity(text, resource)
        except ValueError as error:
            assert str(error).isprintable()
        else:
            assert 0 <= amount <= largest_amount(resource)
            assert parse_quantity(format_quantity(amount, resource), resource) == amount


def duration(text):
    with suppress(ValueError):
        assert 0 <= parse_duration(text) < 1e10
    assert (read_duration(text) or 0) >= 0


def acl(text):
    with suppress(ValueError):
        parsed = parse_acl(text, warn=lambda _: None)
        assert "*" in text or not parsed.everybody
        assert all(name in text for name in parsed.users | parsed.groups)


def loader(text):
    problems = check(text)
    assert all(problem.line > 0 and problem.message.isprintable() for problem in problems)
    errors = [problem for problem in problems if problem.severity == "error"]
    try:
        assert load_policy(text).partitions and not errors
    except ConfigError as error:
        assert error.problems == errors


def values(data):
    """From raw text, `loader` does not get as far as the durations and ACLs of a queue."""
    loader(json.dumps(edited(atheris.FuzzedDataProvider(data), SAMPLE), ensure_ascii=False))


if __name__ == "__main__":
    target = {each.__name__: each for each in (quantity, duration, acl, loader, values)}[sys.argv.pop(1)]
    atheris.Setup(sys.argv, target if target is values else lambda data: target(data.decode(errors="replace")))
    atheris.Fuzz()
