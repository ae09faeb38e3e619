import asyncio

import pytest
from aiohttp.test_utils import TestServer

from moorage.kubernetes.webhook import server

pytestmark = pytest.mark.without_webhook


@pytest.mark.parametrize(
    ("limit", "sent", "answer"),
    [
        ("IDLE_SECONDS", b"", b""),
        ("BODY_SECONDS", b"POST /mutate HTTP/1.1\r\nHost: webhook\r\nContent-Length: 9\r\n\r\n{", b"HTTP/1.1 408"),
    ],
)
def test_a_caller_that_falls_silent_is_not_waited_for(monkeypatch, limit, sent, answer):
    monkeypatch.setattr(server, limit, 0.1)

    async def call():
        async with TestServer(server.Webhook(None, None).application(), host="127.0.0.1") as webhook:
            reader, writer = await asyncio.open_connection(webhook.host, webhook.port)
            writer.write(sent)
            try:
                return await asyncio.wait_for(reader.readline(), 60)
            finally:
                writer.close()

    assert asyncio.run(call())[:12] == answer
