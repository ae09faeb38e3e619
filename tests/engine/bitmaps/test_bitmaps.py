"""The bitmap indexes against plain lists, through random changes."""

from random import Random

import pytest

from moorage.engine.bitmaps import order_index, vector_index
from moorage.engine.bitmaps.group_order import GroupOrder
from moorage.engine.bitmaps.order_index import SlotOrder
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
    monkeypatch.setattr(vector_index, "MAX_LATEST_AMOUNTS", 2 + 2 * seed)
    rng, items = Random(seed), [None] * 100
    index = VectorIndex(items, int)

    def vector(least=0):
        return join([rng.choice([0, rng.randint(least, 4), rng.randint(least, 4) * 2**70]) for _ in range(3)])

    for _ in range(1500):
        slot = rng.randrange(len(items))
        items[slot] = None
        if rng.random() < 0.7:
            index.erase(1 << slot)
            items[slot] = vector()
            index.add(slot)
        if rng.random() < 0.5:
            needs = {slot: need for slot, need in enumerate(items) if need is not None}
            budget, least, types = vector(least=-1), vector(), rng.choice([ALL, Demand(vector()).types])
            fitting = [slot for slot, need in needs.items() if not Demand(need).short(budget) & types]
            found = index.fitting(budget) if types == ALL else index.fitting_in(budget, types)
            assert found & bitmap_of(needs) == bitmap_of(fitting)
            larger = [slot for slot, need in needs.items() if Demand(least).fits(need)]
            assert index.at_least(least) & bitmap_of(needs) == bitmap_of(larger)


@pytest.mark.parametrize("seed", range(5))
def test_the_order_index_finds_all_the_candidates_with_the_lowest_key(seed, monkeypatch):
    monkeypatch.setattr(order_index, "MIN_BUCKET_KEYS", 3)
    rng, order, group_of = Random(seed), GroupOrder({}), {}
    keys = {group: rng.randrange(50) for group in range(80 if seed else 10)}
    for _ in range(1500):
        slot, group = rng.randrange(150) * 9, rng.randrange(len(keys))
        if slot in group_of:
            order.remove(group_of.pop(slot), slot)
        else:
            order.add(group_of.setdefault(slot, group), slot)
        keys[group] = rng.randrange(50)
        order.changed[group] = None
        if candidates := [slot for slot in group_of if rng.random() < 0.2]:
            lowest = min(keys[group_of[slot]] for slot in candidates)
            expected = [slot for slot in candidates if keys[group_of[slot]] == lowest]
            order.catch_up(keys.get)
            assert order.lowest(bitmap_of(candidates)) == bitmap_of(expected)


@pytest.mark.parametrize("out_of_order", [0, 0.02, 0.3, 1])
def test_the_slot_order_finds_the_candidate_with_the_lowest_key(out_of_order, monkeypatch):
    monkeypatch.setattr(order_index, "MIN_BUCKET_KEYS", 3)
    monkeypatch.setattr(order_index, "MAX_ASCENDING_KEYS", 40)
    rng, order, keys = Random(1), SlotOrder(), {}
    for step in range(3000):
        for slot in step % 200, rng.randrange(400):
            assert order.pop(slot) == keys.pop(slot, None)
        keys[step % 200] = rng.random() * step if rng.random() < out_of_order else step
        order.put(step % 200, keys[step % 200])
        if candidates := [slot for slot in keys if rng.random() < 0.1]:
            assert order.first(bitmap_of(candidates)) == min(candidates, key=keys.get)
