"""A relay in front of the real API server, for the faults that it cannot be made to give."""

import asyncio
import json
import ssl
import threading
from pathlib import Path

import aiohttp
from aiohttp import web

from tests.support import free_port


class Relay:
    """`fault(request, forward)` answers each request; by default it just awaits `forward()`."""

    def __init__(self, lab):
        self.fault = lambda request, forward: forward()
        self.requests = []
        self.frozen_path = None
        """Watches of this path stay open, but deliver nothing."""
        self.rewrite_path = self.rewrite_reply = lambda text: text
        """With these, the server can be made to look like a later release. A watch is rewritten line by line."""
        self._lab = lab
        self._port = free_port()
        self._watches = set()
        config = json.loads(Path(lab.environment["KUBECONFIG"]).read_text())
        config["clusters"][0]["cluster"] = {"server": f"http://127.0.0.1:{self._port}"}
        self.kubeconfig = lab.directory / f"relay-{self._port}.kubeconfig"
        self.kubeconfig.write_text(json.dumps(config))
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def __enter__(self):
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def start_scheduler(self, *options):
        return self._lab.start_scheduler(*options, KUBECONFIG=str(self.kubeconfig))

    def drop_watches(self):
        self._loop.call_soon_threadsafe(lambda: [transport.abort() for transport in list(self._watches)])

    def count(self, method, ending):
        return sum(request == method and path.endswith(ending) for request, path in self.requests)

    async def _start(self):
        connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=self._lab.authority), limit=0)
        self._session = aiohttp.ClientSession(connector=connector, read_bufsize=2**21)
        self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port).start()

    async def _stop(self):
        await self._runner.cleanup()
        await self._session.close()

    async def _handle(self, request):
        self.requests.append((request.method, request.path))
        body = await request.read()
        return await self.fault(request, lambda: self._forward(request, body))

    async def _forward(self, request, body):
        headers = {name: request.headers[name] for name in ("Authorization", "Content-Type", "Accept")}
        url = self._lab.api.url + self.rewrite_path(request.path_qs)
        async with self._session.request(request.method, url, data=body, headers=headers) as answer:
            if "watch" not in request.query:
                return web.Response(status=answer.status, body=self.rewrite_reply(await answer.read()))
            stream, transport = web.StreamResponse(status=answer.status), request.transport
            await stream.prepare(request)
            self._watches.add(transport)
            try:
                async for line in answer.content:
                    while request.path == self.frozen_path:
                        await asyncio.sleep(0.05)
                    await stream.write(self.rewrite_reply(line))
            finally:
                self._watches.discard(transport)
            return stream


def refusal(status, message="injected", **headers):
    return web.json_response({"code": status, "message": message}, status=status, headers=headers)
