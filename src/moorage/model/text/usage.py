"""A usage report as text, for the command line and the pages."""

import csv
import io

from moorage.model.history import Grouping, Usage, UsageReport
from moorage.model.text.durations import describe_duration
from moorage.model.text.periods import format_moment
from moorage.model.text.wording import abbreviate

KEYS: dict[Grouping, tuple[str, ...]] = {
    "user": ("user",),
    "queue": ("queue",),
    "job": ("job", "name", "user", "queue"),
}
_AMOUNTS = tuple(field for field in Usage.__struct_fields__ if field not in KEYS["job"])
_FORMULA_STARTS = ("=", "+", "-", "@")


def usage_csv(report: UsageReport, headings: bool = True) -> str:
    out = io.StringIO()
    writer = csv.writer(out)
    if headings:
        writer.writerow([*KEYS[report.by], *_AMOUNTS])
    for row in report.rows:
        keys = [_text_cell(getattr(row, key) or "") for key in KEYS[report.by]]
        writer.writerow([*keys, *(f"{getattr(row, amount):.6f}".rstrip("0").rstrip(".") for amount in _AMOUNTS)])
    return out.getvalue()


def _text_cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, and shows it as text after an apostrophe."""
    text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def format_hours(hours: float) -> str:
    return "0" if not hours else "<0.01" if hours < 0.005 else f"{hours:,.2f}"


def usage_notes(report: UsageReport) -> list[str]:
    """Why the figures may be incomplete."""
    notes = []
    if report.gaps:
        gaps = [
            f"{describe_duration(max(1, gap.until - gap.since))} from {format_moment(gap.since)}" for gap in report.gaps
        ]
        notes.append(f"Runs may be missing, as the history was not being recorded for {abbreviate(gaps, 3)}.")
    if report.expired_before:
        kept = "jobs are no longer listed" if report.by == "job" else "usage is kept by whole hours"
        notes.append(f"Before {format_moment(report.expired_before)}, {kept}.")
    return notes
