"""Writes that only the leader may send."""

from moorage.kubernetes.api.client import JSON, Client
from moorage.kubernetes.context.leadership import Leadership


class Writer:
    def __init__(self, client: Client, leadership: Leadership) -> None:
        self.client = client
        self.leadership = leadership

    async def write(self, method: str, path: str, body: object, content_type: str = JSON) -> bytes:
        """Wait until this replica leads, then send the request once. Raises ApiError."""
        await self.leadership.held()
        return await self.client.request(method, path, body, content_type=content_type, attempts=1)
