from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage.engine.placement.fragmentation.prices import remainder_value


def test_shares_that_tile_a_gpu_are_worth_what_they_measure():
    worth = remainder_value(Counter({250: 100, 500: 100}))
    assert worth[[249, 250, 500, 750, 1000]] == pytest.approx([0, 0.25, 0.5, 0.75, 1])


def test_a_remainder_is_worthless_if_its_fillers_have_plenty_of_others():
    assert remainder_value(Counter({800: 100, 200: 10}))[200] == pytest.approx(0)
    assert remainder_value(Counter({800: 10, 200: 100}))[200] == pytest.approx(0.2)


@given(st.dictionaries(st.integers(1, 999), st.integers(1, 1000), min_size=1, max_size=8))
def test_prices_bound_the_gpus_needed_from_below_and_no_worse_than_volume_does(shares):
    worth = remainder_value(Counter(shares))
    bound = sum(worth[size] * count for size, count in shares.items())
    volume = sum(size * count for size, count in shares.items()) / 1000
    unmixed = sum(count / (1000 // size) for size, count in shares.items())
    assert volume - 1e-3 <= bound <= unmixed + 1e-3
    assert (worth[:-1] <= worth[1:] + 1e-9).all()
    assert (worth + worth[::-1] <= 1 + 1e-6).all()
