"""Holds, dependencies, throttles and drains: the rules that keep a task from waiting for its turn at all."""
