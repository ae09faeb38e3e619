"""Errors of the API server, and retries with exponential back-off."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from moorage.model.errors import MoorageError

T = TypeVar("T")

NO_ANSWER = 0
MAX_BACKOFF_SECONDS = 10

log = logging.getLogger(__name__)


class ApiError(MoorageError):
    """An error status, or with the status `NO_ANSWER` a request whose outcome is unknown."""

    def __init__(self, request: str, status: int, message: str, retry_after: float = 0) -> None:
        super().__init__(f"{request}: {message}")
        self.status = status
        self.message = message
        self.retry_after = retry_after

    @property
    def is_transient(self) -> bool:
        return self.status in (NO_ANSWER, 429) or self.status >= 500

    @property
    def fate_is_unknown(self) -> bool:
        """The write may have happened, or may still happen."""
        return self.is_transient and self.status != 429

    async def pause(self, failures: int, longest: float = MAX_BACKOFF_SECONDS) -> None:
        """Wait before the next attempt, for at least as long as the server asked."""
        await asyncio.sleep(max(self.retry_after, back_off(failures, longest)))


def back_off(failures: int, longest: float = MAX_BACKOFF_SECONDS) -> float:
    """Seconds to wait after so many consecutive failures. Jitter keeps replicas and workers from retrying together."""
    return min(0.1 * 2.0 ** min(failures, 20), longest) * random.uniform(0.5, 1)


def log_and_retry(error: ApiError, failures: int) -> bool:
    """A `should_retry` that never gives up. Only the first failure is a warning."""
    log.log(logging.WARNING if failures == 1 else logging.DEBUG, "%s; trying again", error)
    return True


async def retry(
    call: Callable[[], Awaitable[T]],
    should_retry: Callable[[ApiError, int], bool] = lambda error, failures: error.is_transient,
    longest: float = MAX_BACKOFF_SECONDS,
) -> T:
    """Repeat `call` until it succeeds. `should_retry` gets each error with the number of failures so far."""
    failures = 0
    while True:
        try:
            return await call()
        except ApiError as error:
            failures += 1
            if not should_retry(error, failures):
                raise
            await error.pause(failures, longest)
