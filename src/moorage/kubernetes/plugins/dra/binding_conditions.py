"""Binding conditions: a pod is bound only once its devices' drivers report them ready, for example attached."""

import asyncio
import time
from collections.abc import Callable, Sequence

from moorage.kubernetes.plugins.dra.objects import Allocation, DeviceStatus, Result
from moorage.kubernetes.plugins.dra.tracker import AllocationTracker
from moorage.model.errors import MoorageError

TIMEOUT_SECONDS = 600


async def wait_until_ready(tracker: AllocationTracker, key: str, announce: Callable[[str], None]) -> None:
    """Return when all conditions of an allocation that has been written are true. Raises MoorageError.

    `announce` is told once what is being waited for.
    """
    started, is_announced = time.time(), False
    while allocation := tracker.allocation(key):
        claim = tracker.claims.items.get(key)
        if not (pending := _pending_conditions(key, allocation, claim.status.devices if claim else ())):
            return
        if not is_announced:
            announce(pending)
            is_announced = True
        since = allocation.allocation_timestamp.timestamp() if allocation.allocation_timestamp else started
        try:
            await asyncio.wait_for(tracker.next_change(key), since + TIMEOUT_SECONDS - time.time())
        except TimeoutError:
            raise MoorageError(f"claim {key} has waited {TIMEOUT_SECONDS} s for {pending}") from None
    raise MoorageError(f"claim {key} has lost its allocation")


def _pending_conditions(key: str, allocation: Allocation, statuses: Sequence[DeviceStatus]) -> str:
    """The conditions that are not true yet, as text. Raises MoorageError if a failure condition is true."""
    pending = []
    for result in allocation.devices.results:
        true, device = _true_conditions(statuses, result), "/".join(result.address)
        for name in true.keys() & result.binding_failure_conditions:
            raise MoorageError(f"device {device} of claim {key} reports {name}: {true[name] or 'no message'}")
        pending += [f"{name} of device {device}" for name in result.binding_conditions if name not in true]
    return ", ".join(pending)


def _true_conditions(statuses: Sequence[DeviceStatus], result: Result) -> dict[str, str]:
    """The message of each, by type."""
    return {
        condition.type: condition.message
        for status in statuses
        if (status.driver, status.pool, status.device) == result.address and status.share_id in ("", result.share_id)
        for condition in status.conditions or ()
        if condition.status == "True"
    }
