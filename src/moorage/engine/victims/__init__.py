"""The possible victims on each node, and what evicting them would cost. `preemption/` decides who may evict them."""
