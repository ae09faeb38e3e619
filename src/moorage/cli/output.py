"""Printing for terminals and for programs."""

from collections.abc import Iterable, Sequence

import click
import msgspec

from moorage.model.codec import encoder
from moorage.model.text.escaping import plain

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(encoder.encode(value)))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns. A heading that starts with `>` is set to the right.

    Importing a table library would cost short commands a third of their time.
    """
    lines = [[heading.lstrip(">") for heading in headings], *(list(map(plain, map(str, row))) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    layout = "  ".join(
        f"{{:{'>' if heading.startswith('>') else '<'}{width}}}"
        for heading, width in zip(headings, widths, strict=True)
    )
    head, *body = (layout.format(*line).rstrip() for line in lines)
    click.echo("\n".join([click.style(head, bold=True), *body]))
