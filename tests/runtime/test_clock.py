import pytest

from moorage.runtime import clock


@pytest.mark.parametrize(
    ("steps", "followed"),
    [([86_400, 0, 0], 0), ([-86_400] * 3, 0), ([86_400] * 3, 86_400)],
    ids=["ahead-and-back", "back", "ahead-for-good"],
)
def test_only_a_lasting_step_forward_is_followed(monkeypatch, steps, followed):
    elapsed = step = 0
    monkeypatch.setattr(clock, "_since_boot", lambda: elapsed)
    monkeypatch.setattr(clock.time, "time", lambda: 10**9 + elapsed + step)
    steady, readings = clock.SteadyClock(), []
    for step in steps:  # noqa: B007 - the clock reads it
        elapsed += clock.SETTLE_SECONDS / 2
        readings.append(steady() - 10**9 - elapsed)
    assert readings == [0, 0, followed]
