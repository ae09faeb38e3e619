"""The bitmap indexes against plain lists, through random changes."""

from random import Random

import pytest

from moorage.engine.bitmaps import order_index, vector_index
from moorage.engine.bitmaps.order_index import GroupOrder
from moorage.engine.bitmaps.slots import SlotSet, slots_in
from moorage.engine.bitmaps.vector_index import VectorIndex
from moorage.engine.vectors import ALL, Demand, join


def bitmap_of(slots):
    return sum(1 << slot for slot in slots)


@pytest.mark.parametrize("seed", range(5))
def test_a_slot_set_holds_what_was_added_and_not_removed(seed):
    rng, slots, expected = Random(seed), SlotSet(), set()
    for _ in range(500):
        slot = rng.choice([rng.randrange(20), rng.randrange(5000), *expected][:3])
        (slots.remove if slot in expected else slots.add)(slot)
        expected ^= {slot}
        assert set(slots_in(slots.bitmap())) == expected and bool(slots) == bool(expected)


@pytest.mark.parametrize("seed", range(5))
def test_the_vector_index_finds_exactly_what_fits_and_what_is_larger(seed, monkeypatch):
    monkeypatch.setattr(vector_index, "SEGMENT_SLOTS", 32)
    rng, items = Random(seed), [None] * 100
    index = VectorIndex(items, Demand)

    def vector(least=0):
        return join([rng.choice([0, rng.randint(least, 4), rng.randint(least, 4) * 2**70]) for _ in range(3)])

    for _ in range(1500):
        slot = rng.randrange(len(items))
        items[slot] = None if rng.random() < 0.3 else vector()
        if items[slot] is not None:
            index.add(slot)
        if rng.random() < 0.5:
            needs = {slot: need for slot, need in enumerate(items) if need is not None}
            budget, least, types = vector(least=-1), vector(), rng.choice([ALL, Demand(vector()).types])
            fitting = [slot for slot, need in needs.items() if not Demand(need).short(budget) & types]
            assert index.fitting(budget, types) & bitmap_of(needs) == bitmap_of(fitting)
            larger = [slot for slot, need in needs.items() if Demand(least).fits(need)]
            assert index.at_least(least) & bitmap_of(needs) == bitmap_of(larger)


@pytest.mark.parametrize("seed", range(5))
def test_the_order_index_finds_all_the_candidates_with_the_lowest_key(seed, monkeypatch):
    monkeypatch.setattr(order_index, "MIN_BUCKET_KEYS", 3)
    rng, order, group_of = Random(seed), GroupOrder(), {}
    keys = {group: rng.randrange(50) for group in range(80)}
    for _ in range(1500):
        slot, group = rng.randrange(150) * 9, rng.randrange(80)
        if slot in group_of:
            order.remove(group_of.pop(slot), slot)
        else:
            order.add(group_of.setdefault(slot, group), slot)
        keys[group] = rng.randrange(50)
        order.reorder(group)
        if candidates := [slot for slot in group_of if rng.random() < 0.2]:
            lowest = min(keys[group_of[slot]] for slot in candidates)
            expected = [slot for slot in candidates if keys[group_of[slot]] == lowest]
            assert order.lowest(bitmap_of(candidates), keys.get) == bitmap_of(expected)
