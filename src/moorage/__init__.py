"""Moorage: a multi-tenant batch and GPU scheduler.

The names below, with `moorage.model.events`, `.decisions` and `.reasons`, are the library's public interface.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moorage.client import Client
    from moorage.config.load import load_policy
    from moorage.engine.engine import Engine
    from moorage.model.errors import MoorageError
    from moorage.model.resources import Resources
    from moorage.model.text.sentences import narrate
    from moorage.simulator import simulate

__all__ = ["Client", "Engine", "MoorageError", "Resources", "load_policy", "narrate", "simulate"]

# Each is imported on first use, because every command imports this package and must start quickly.
_HOMES = {
    "Client": "client",
    "Engine": "engine.engine",
    "MoorageError": "model.errors",
    "Resources": "model.resources",
    "load_policy": "config.load",
    "narrate": "model.text.sentences",
    "simulate": "simulator",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'moorage' has no attribute {name!r}")
    return getattr(importlib.import_module(f"moorage.{_HOMES[name]}"), name)
