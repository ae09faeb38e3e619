import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage.model.quantity import format_quantity, largest_amount, parse_quantity, round_quantity


@pytest.mark.parametrize(
    ("value", "resource", "thousandths"),
    [
        (2, "vcore", 2000),
        ("500m", "vcore", 500),
        ("0.5", "vcore", 500),
        (".5", "nvidia.com/gpu", 500),
        (0.1, "vcore", 100),
        (123456789.001, "vcore", 123456789001),
        ("0.0001", "vcore", 1),
        (1e-12, "vcore", 1),
        (1e18, "memory", 10**21),
        ("1.5Gi", "memory", 1536 * 2**20 * 1000),
        (" 16 Gi ", "memory", 16 * 2**30 * 1000),
        ("1/3", "nvidia.com/gpu", 333),
        ("2 / 3", "nvidia.com/gpu", 666),
        ("0.3334", "nvidia.com/gpu", 334),
        ("4/3", "vcore", 1334),
        ("1.0001", "nvidia.com/gpu", 1001),
        ("2k", "pods", 2_000_000),
        (2**63 - 1, "memory", (2**63 - 1) * 1000),
    ],
)
def test_quantities_are_read_in_thousandths(value, resource, thousandths):
    assert parse_quantity(value, resource) == thousandths


@pytest.mark.parametrize(
    ("value", "resource", "words"),
    [
        ("1E", "vcore", "too large"),
        ("8Ei", "memory", "too large"),
        ("16Ei", "memory", "too large"),
        (2**64, "memory", "too large"),
        (1e300, "memory", "too large"),
        ("4GB", "memory", "did you mean `Gi`"),
        ("512K", "memory", "did you mean `Ki`"),
        ("4x", "memory", "unknown suffix"),
        ("500m", "memory", "only vcore"),
        *[
            (bad, "vcore", "not a quantity")
            for bad in ("", ".", "-1", "1,5", "1/0", "1/2/3", "1e3", "Gi", True, None, float("inf"))
        ],
    ],
)
def test_a_large_or_malformed_quantity_is_refused_and_never_wraps(value, resource, words):
    with pytest.raises(ValueError, match=words):
        parse_quantity(value, resource)


@given(st.data(), st.sampled_from(["vcore", "memory", "pods"]))
def test_formatting_reads_back_exactly(data, resource):
    amount = data.draw(st.integers(0, largest_amount(resource)))
    assert parse_quantity(format_quantity(amount, resource), resource) == amount


@pytest.mark.parametrize("written", [lambda n: f"1/{n}", lambda n: 1 / n], ids=["text", "float"])
def test_equal_shares_fill_a_unit_and_never_overfill_it(written):
    fitting = {n: 1000 // parse_quantity(written(n)) for n in range(1, 1001)}
    assert all(fitting[n] == n for n in range(1, 36))
    assert all(count <= n for n, count in fitting.items())


def test_text_for_people():
    assert round_quantity(parse_quantity("1536Mi"), "memory") == "1.5Gi"
    assert [round_quantity(amount) for amount in (0, 250, 100_000)] == ["0", "0.25", "100"]
