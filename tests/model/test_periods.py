import time
from datetime import datetime

import pytest

from moorage.model.errors import MoorageError
from moorage.model.history import Usage, UsageReport
from moorage.model.text.periods import read_period
from moorage.model.text.usage import usage_csv


@pytest.fixture(autouse=True)
def berlin(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def at(text):
    return 1e12 if text is None else datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("period", "since", "until", "start", "end"),
    [
        (None, None, None, "2026-12-16T12:00", None),
        ("last-month", None, None, "2026-12-01", "2027-01-01"),
        ("This month", None, None, "2027-01-01", "2027-02-01"),
        ("yesterday", None, None, "2027-01-14", "2027-01-15"),
        ("2026", None, None, "2026-01-01", "2027-01-01"),
        ("2026/10/25", None, None, "2026-10-25T00:00+02:00", "2026-10-26T00:00+01:00"),
        ("20261025", None, None, "2026-10-25", "2026-10-26"),
        (None, "2026-10", "2026-11", "2026-10-01", "2026-12-01"),
        (None, "2026-10-03 14:00", "2026-10-03T15:00Z", "2026-10-03T14:00", "2026-10-03T17:00"),
        (None, "12h", "1h", "2027-01-15T00:00", "2027-01-15T11:00"),
        (None, None, "1790000000.5", "1970-01-01T00:00Z", "2026-09-21T14:13:20.5Z"),
    ],
)
def test_periods(period, since, until, start, end):
    assert read_period(period, since, until, at("2027-01-15T12:00")) == (at(start), at(end))


@pytest.mark.parametrize("text", ["03/10/2026", "2026-13", "2026-02-30", "soon", "-5", "0001-01-01"])
def test_what_is_no_period_is_refused_with_examples(text):
    with pytest.raises(MoorageError, match="is not a time or a period; write one such as 2026-10"):
        read_period(text, None, None, 2e9)


def test_a_period_may_not_end_before_it_begins():
    with pytest.raises(MoorageError, match="before it begins"):
        read_period(None, "2026-11", "2026-09", 2e9)


def test_csv_cells_that_start_like_a_formula_stay_text():
    names = ["=1+1", "+a", "-2", "@x", " =y", "\t=z", "a,b\nc"]
    report = UsageReport("user", 0, 1, Usage(), [Usage(user=name, gpu_hours=10) for name in names], False, [], None)
    cells = [line.partition(",10,0,")[0] for line in usage_csv(report).splitlines()[1:]]
    assert cells == ["'=1+1", "'+a", "'-2", "'@x", "' =y", "\\t=z", '"a,b\\nc"']
