from hypothesis import given
from hypothesis import strategies as st

from moorage.simulator.capacity.search import Search


def searched(late, allowed, low, high, exhaustive_up_to, largest):
    search = Search(lambda sizes: {size: late(size) for size in sizes}, allowed, 1, largest)
    search.run(low, high, exhaustive_up_to)
    return search


@given(st.lists(st.integers(0, 9), max_size=60), st.floats(0, 70), st.floats(16, 70))
def test_an_exhaustive_search_finds_the_fewest_on_any_curve(bumps, low, high):
    curve = [max(0, 60 - size - 5 * bump) for size, bump in enumerate([*bumps, *[0] * (64 - len(bumps))])]
    search = searched(lambda size: curve[size - 1], 3, low, high, 64, largest=64)
    assert search.is_exhaustive
    assert search.fewest == next(size for size, late in enumerate(curve, 1) if late <= 3)


def test_a_quick_search_finds_a_dip_below_the_crossing_in_few_replays():
    search = searched(lambda size: 0 if size == 493 else max(0, 600 - size), 100, 200, 2000, 0, largest=10_000)
    assert (search.fewest, search.is_exhaustive) == (493, False)
    assert len(search.late) < 50


def test_the_search_ends_when_more_nodes_do_not_help():
    search = searched(lambda size: max(10, 50 - size), 5, 1, 20, 100, largest=200_000)
    assert search.fewest is None
    assert max(search.late) <= 400


@given(st.integers(61, 120))
def test_a_large_trace_takes_few_replays(answer):
    search = searched(lambda size: round(1000 * 1.15 ** (answer - size)), 1000, 47, 156, 12, largest=10_000)
    assert search.fewest == answer
    assert len(search.late) <= 12
