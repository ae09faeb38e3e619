from base64 import b64encode
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509

from moorage.kubernetes.webhook.certificates import HANDOVER_LEAD, LIFETIME, SUCCESSOR_LEAD, renewed, signer
from tests.kubernetes.support.lab import NAMESPACE, eventually
from tests.kubernetes.support.webhook import Webhook
from tests.support import free_port

pytestmark = pytest.mark.without_webhook

DAY = timedelta(days=1)


def test_an_authority_is_trusted_long_before_it_signs_and_long_after():
    start = datetime(2030, 1, 1, tzinfo=UTC)
    authorities, trusted, signers = [], [], []
    for day in range(1500):
        authorities = renewed(authorities, start + day * DAY)
        trusted.append({authority.certificate for authority in authorities})
        signers.append(signer(authorities, start + day * DAY).certificate)
    assert len(set(signers)) >= 4
    for day, certificate in enumerate(signers):
        assert all(certificate in bundle for bundle in trusted[max(0, day - 80) : day + 29])


def test_replicas_share_one_authority_and_renew_it(lab, api):
    replicas = [Webhook(lab), Webhook(lab, free_port())]
    first = replicas[0]

    def wait_until_trusted(authorities=None):
        for replica in replicas:
            replica.wait_for(lambda replica=replica: replica.is_healthy(authorities))
        first.wait_until_called()

    def published():
        return x509.load_pem_x509_certificates(first.trusted_authorities())

    def store(pem):
        data = {"authority.pem": b64encode(pem).decode(), "successor.pem": None}
        api.patch("secrets", "moorage-webhook", {"data": data}, NAMESPACE)

    def store_one_that_lasts(time_left):
        [authority] = renewed([], datetime.now(UTC) + time_left - LIFETIME)
        store(authority.private_pem)
        eventually(lambda: len(published()) == 2 and published()[0] == authority.certificate)
        return authority

    wait_until_trusted()
    assert len(published()) == 1

    ageing = store_one_that_lasts(SUCCESSOR_LEAD - DAY)
    wait_until_trusted(ageing.public_pem)

    ending = store_one_that_lasts(HANDOVER_LEAD - DAY)
    wait_until_trusted(first.trusted_authorities().removeprefix(ending.public_pem))

    for lose in (lambda: store(b"garbage"), lambda: api.delete("secrets", "moorage-webhook", NAMESPACE)):
        lost = published()
        lose()
        eventually(lambda lost=lost: not set(published()) & set(lost))
        wait_until_trusted()

    kept = published()
    lab.install("podLabels.tier=system")
    assert published() == kept
    wait_until_trusted()
