import gzip
import json
from base64 import b64encode

import pytest

from moorage.kubernetes.ha.checkpoint import KEY, NAME, Checkpoint, encode
from moorage.kubernetes.webhook.server import MAX_BODY_BYTES
from moorage.model.events import Restore
from tests.kubernetes.support.api import ApiError
from tests.kubernetes.support.builders import pod
from tests.kubernetes.support.lab import NAMESPACE, eventually
from tests.kubernetes.support.webhook import Webhook

pytestmark = pytest.mark.without_webhook

QUEUES = """\
partitions:
  - name: default
    queues:
      - name: root
        queues:
          - name: team-a
            resources: {max: {memory: %s}}
"""
GOOD, BAD = QUEUES % "8Gi", QUEUES % "plenty"
BYPASS = "admissionController.filtering.bypassNamespaces"


def config_map(name="yunikorn-configs", namespace=NAMESPACE, **content):
    return {"metadata": {"name": name, "namespace": namespace}, **content}


def zipped(content):
    return {"binaryData": {"queues.yaml.gz": b64encode(content).decode()}}


def test_an_invalid_config_map_is_refused_with_the_reason(lab, api, webhook):
    eventually(lambda: not api.admits("configmaps", config_map(data={"queues.yaml": BAD})))
    refusals = [
        ({"data": {"queues.yaml": BAD}}, r"queues.yaml, line 7: queue root.team-a: .*plenty"),
        ({"data": {"service.policyGroup": "other", "other.yaml": BAD}}, "other.yaml, line 7"),
        (zipped(gzip.compress(BAD.encode())), "line 7"),
        (zipped(b"not gzip"), "cannot read queues.yaml.gz"),
        ({"data": {"service.volumeBindTimeout": "soon"}}, "service.volumeBindTimeout is `soon`"),
        ({"data": {BYPASS: "^a$,("}}, "bypassNamespaces is"),
        ({"data": {"admissionController.accessControl.trustControllers": "maybe"}}, "write true or false"),
    ]
    for content, reason in refusals:
        with pytest.raises(ApiError, match=reason):
            api.create("configmaps", config_map(**content))
    assert api.admits("configmaps", config_map(**zipped(gzip.compress(GOOD.encode()))))
    assert api.admits("configmaps", config_map("unrelated", data={"queues.yaml": BAD}))
    assert api.admits("configmaps", config_map(namespace="default", data={"queues.yaml": BAD}))

    # The two maps are judged together.
    with pytest.raises(ApiError, match="line 7"):
        lab.configure(BAD, name="yunikorn-defaults")
    lab.configure(GOOD)
    eventually(lambda: lab.configure(BAD, name="yunikorn-defaults") is None)
    with pytest.raises(ApiError, match="line 7"):
        lab.configure()


def test_bad_settings_that_slip_in_never_bring_back_the_defaults(lab, api, webhook):
    def scheduler_name(namespace="default"):
        stored = api.create("pods", pod("web", namespace=namespace, schedulerName="other"), dryRun="All")
        return stored["spec"]["schedulerName"]

    lab.configure(settings={BYPASS: "^default$"})
    eventually(lambda: scheduler_name() == "other")
    api.delete("validatingwebhookconfigurations", "moorage-configuration")
    eventually(lambda: lab.configure(settings={BYPASS: "("}) is None)
    eventually(lambda: "keeping the last good settings" in webhook.log())
    assert scheduler_name() == "other"

    assert webhook.stop() == 0
    restarted = Webhook(lab)
    assert restarted.popen.wait(120) == 1
    assert f"Error: {BYPASS} is `(`" in restarted.log()

    # As a scheduler would have left it.
    checkpoint = encode(Checkpoint(Restore(at=0), settings={BYPASS: "^default$"}))
    api.create("leases", {"metadata": {"name": NAME, "namespace": NAMESPACE, "annotations": {KEY: checkpoint}}})
    restarted = Webhook(lab)
    restarted.wait_for(restarted.is_healthy)
    api.add_namespace("team-a")
    eventually(lambda: scheduler_name("team-a") == "yunikorn")
    assert scheduler_name() == "other"


def test_what_is_no_review_is_turned_away(webhook):
    def review(**fields):
        return json.dumps({"request": {"uid": "1", "kind": {"kind": "Job"}, "namespace": "default"} | fields})

    connection = webhook.connect()
    bodies = [
        "",
        b"\xff",
        review(namespace="../secrets"),
        review(object={"spec": {"template": 5}}),
        review(object="DEEP").replace('"DEEP"', '{"a":' * 100_000 + "1" + "}" * 100_000),
    ]
    for body in bodies:
        assert connection.request("POST", "/mutate", body=body).status == 400
    assert connection.request("POST", "/mutate", body=b" " * (MAX_BODY_BYTES + 1)).status == 413
    assert webhook.is_healthy()
    assert "Traceback" not in webhook.log()
