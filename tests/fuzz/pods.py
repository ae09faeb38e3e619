"""Coverage-guided fuzzing of what users write on Kubernetes objects. It needs `pip install atheris`.

python -m tests.fuzz.pods TARGET -max_total_time=60 -rss_limit_mb=1024 -timeout=10 [CORPUS_FOLDER]
"""

import json
import logging
import sys
from contextlib import suppress

import atheris

from tests.fuzz.edits import edited, spliced, text

with atheris.instrument_imports(include=["moorage.kubernetes", "moorage.config", "moorage.model"]):
    from moorage.kubernetes.api.quantity import amount_of
    from moorage.kubernetes.context import settings as config_maps
    from moorage.kubernetes.plugins.dra.cel import Selector
    from moorage.kubernetes.plugins.dra.devices import PoolDevice
    from moorage.kubernetes.plugins.dra.objects import ListedDevice, NodeSelection, SelectorError
    from moorage.kubernetes.webhook.rules import Rules
    from moorage.model.codec import encoder, event_decoder
    from moorage.model.errors import MoorageError
    from tests.kubernetes.support import builders
    from tests.kubernetes.support.helpers import Y, group
    from tests.kubernetes.support.offline import Offline

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
TERM = {"matchExpressions": [{"key": "rack", "operator": "NotIn", "values": ["1"]}]}
PEERS = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"a": "b"}}, "matchLabelKeys": ["a"]}
WORKERS = group("worker", 2, memory="1Gi") | {
    "labels": {"a": "b"},
    "nodeSelector": {"rack": "2"},
    "tolerations": [{"key": "k", "operator": "Exists", "effect": "NoSchedule", "tolerationSeconds": 1}],
    "affinity": {
        "nodeAffinity": {
            REQUIRED: {"nodeSelectorTerms": [TERM]},
            REQUIRED.replace("required", "preferred"): [{"weight": 1, "preference": TERM}],
        },
        "podAffinity": {REQUIRED: [PEERS | {"namespaceSelector": TERM}]},
    },
    "topologySpreadConstraints": [PEERS | {"maxSkew": 1, "minDomains": 1, "whenUnsatisfiable": "DoNotSchedule"}],
}
POD_ANNOTATIONS = {
    "task-groups": [group("driver", 1), WORKERS],
    "task-group-name": "driver",
    "schedulingPolicyParameters": "placeholderTimeoutInSeconds=60 gangSchedulingStyle=Hard",
    "user.info": {"user": "user1", "groups": ["dev"]},
    "app-id": "job",
    "queue": "root.a",
    "allow-preemption": "false",
}
NAMESPACE_ANNOTATIONS = {
    "namespace.quota": {"cpu": "8", "memory": "32Gi"},
    "namespace.guaranteed": {"cpu": 2},
    "namespace.maxApps": "2",
    "namespace.max.cpu": "4",
    "parentqueue": "root.teams",
}
ZONE = {
    "name": "node-0",
    "type": "Node",
    "costs": [{"name": "node-0", "value": 10}],
    "resources": [{"name": name, "capacity": "4", "allocatable": "4", "available": "2"} for name in ("cpu", "a.b/gpu")],
}
TOPOLOGY = {
    "zones": [ZONE, ZONE | {"name": "node-1"}],
    "attributes": [{"name": "topologyManagerPolicy", "value": "restricted"}],
}
SELECTOR_WORDS = """
device.driver device.attributes["a.b"].size device.attributes['a.b'].version device.capacity["a.b"].memory
device.attributes[ quantity("1Gi") quantity("1e99") semver("1.2.3") semver("v01",true) isQuantity( isSemver( quantity(
semver( .compareTo( .isLessThan( .add( .sub( .sign() .asInteger() .asApproximateFloat() .major() sets.contains( b"" b"q"
b"v1" b"q1/0" cel.bind(x, x 1 ( ) [ ] , == > && ! " ' // "a.b"
"""
DEVICE = PoolDevice(
    "a.b",
    "pool",
    ListedDevice(name="d"),
    NodeSelection(),
    {"a.b/size": ("int", 1), "a.b/version": ("version", "1.2.3")},
    {"a.b/memory": "8Gi"},
)


def annotations(data, sample):
    written = {
        key: value if isinstance(value, str) else json.dumps(value) for key, value in edited(data, sample).items()
    }
    return {
        Y + key: spliced(data, value) if data.ConsumeIntInRange(0, 30) == 30 else value
        for key, value in written.items()
    }


def survives(driver):
    """A plain pod still runs, and all that the engine was told could be recorded and replayed."""
    driver.put("nodes", builders.node("spare", cpu=10**6, resources={"a.b/spare": "1"}))
    driver.put("namespaces", {"metadata": {"name": "other"}})
    driver.put("pods", builders.pod("plain", "0", resources={"a.b/spare": "1"}, namespace="other"))
    assert "plain" in driver.schedule()
    assert driver.engine.check() == []
    list(driver.engine.survey())
    assert event_decoder.decode_lines(encoder.encode_lines(driver.events)) == driver.events


def pod(data):
    driver = Offline().put("nodes", builders.node("n1", labels={"rack": "2"}))
    written = annotations(data, POD_ANNOTATIONS)
    driver.put("pods", builders.pod("odd", annotations=written, nodeName="n1" if data.ConsumeBool() else ""))
    survives(driver)


def namespace(data):
    driver = Offline()
    for number in range(2):
        metadata = {"name": "default", "annotations": annotations(data, NAMESPACE_ANNOTATIONS)}
        driver.put("namespaces", {"metadata": metadata})
        driver.put("pods", builders.pod(f"p{number}", labels={"applicationId": f"j{number}"}))
    survives(driver)


def topology(data):
    driver = Offline().put("nodes", builders.node("n1", resources={"a.b/gpu": "8"}))
    driver.put("noderesourcetopologies", edited(data, TOPOLOGY) | {"metadata": {"name": "n1"}})
    survives(driver.put("pods", builders.pod("odd", resources={"a.b/gpu": "2"})))


def settings(data):
    keys = [*config_maps._KEYS, "admissionController.filtering.processNamespaces"]
    with suppress(MoorageError):
        read = config_maps.restore_settings({data.PickValueInList(keys): data.ConsumeUnicodeNoSurrogates(100)})
        assert read.scheduler_names
        Rules(read).scheduled.included.match_any(["default"])


def quantity(data):
    with suppress(ValueError):
        assert 0 <= amount_of(data.ConsumeUnicodeNoSurrogates(100), "vcore") <= 10**82


def selector(data):
    words = (data.PickValueInList([*SELECTOR_WORDS.split(), text(data)]) for _ in range(data.ConsumeIntInRange(1, 12)))
    with suppress(SelectorError):
        assert isinstance(Selector("".join(words)).selects(DEVICE), bool)


class Alarm(logging.Handler):
    """The driver logs its own faults and goes on. Here they are failures."""

    def emit(self, record):
        if record.exc_info and "cannot be read" not in record.msg:
            raise SystemExit(self.format(record))


if __name__ == "__main__":
    logging.getLogger().addHandler(Alarm())
    target = {each.__name__: each for each in (pod, namespace, topology, settings, quantity, selector)}[sys.argv.pop(1)]
    atheris.Setup(sys.argv, lambda data: target(atheris.FuzzedDataProvider(data)))
    atheris.Fuzz()
