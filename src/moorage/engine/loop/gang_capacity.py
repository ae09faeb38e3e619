"""Which gangs of equal members have too little capacity, counted for all of them at once.

Each gang has a binary counter, stored across bitmaps: one bitmap for each binary digit. It starts as far below its
overflow as the gang has members. Each place for a member on a node adds one, so the gangs that could fit overflow.
"""

from moorage.engine.bitmaps.slots import Bitmap
from moorage.engine.loop.candidates import Candidates
from moorage.engine.partition.partition import Partition
from moorage.engine.pending.class_traits import COUNTER_DIGITS, by_gang_size, smallest_member
from moorage.engine.state.node import Node
from moorage.engine.state.reservation import ReservedNodes
from moorage.engine.state.shapes import Shape
from moorage.engine.vectors import Demand, one_of_each, rounded_down

MAX_PLACES_ON_A_NODE = 16
"""A gang with more places than this on one node is taken to fit."""
MAX_NODES_COUNTED = 100
"""Where more nodes have something free, only the gangs are counted that are about as large as the one in hand."""


def gangs_without_capacity(
    partition: Partition, candidates: Candidates, shape: Shape, reserved: ReservedNodes, among: Bitmap
) -> Bitmap:
    """Among those classes that have the pool of this gang of equal members, and its `same` if it has one."""
    index, node_set = partition.pending.index, partition.node_set
    grouping, (member,) = index.grouping(by_gang_size), shape.members
    short = among & index.pools[shape] & grouping["same", shape.same]
    nodes = node_set.with_room(Demand(one_of_each(member.need)))
    if len(nodes) > MAX_NODES_COUNTED:
        nodes = node_set.with_room(Demand(floor := rounded_down(member.need)))
        short &= index.column(smallest_member).at_least(floor)
    pool, domains = node_set.pool_of(shape), dict[str | None, list[Node]]()
    for node in nodes:
        if node in pool and (shape.same is None or shape.same in node.labels):
            domains.setdefault(node.labels[shape.same] if shape.same else None, []).append(node)
    start = [grouping[digit] for digit in range(COUNTER_DIGITS)]
    for domain in domains.values():
        counters = start.copy()
        for node in domain:
            for parts in range(1, MAX_PLACES_ON_A_NODE + 1):
                if not (carry := short & candidates.fitting_on(node, reserved, parts)):
                    break
                for digit in range(COUNTER_DIGITS) if parts < MAX_PLACES_ON_A_NODE else ():
                    counters[digit], carry = counters[digit] ^ carry, counters[digit] & carry
                    if not carry:
                        break
                short ^= carry
    return short
