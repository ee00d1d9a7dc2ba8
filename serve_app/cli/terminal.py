"""Text for a terminal."""

from collections.abc import Iterable, Sequence

import click


def printable(text: object) -> str:
    """Escapes unprintable characters, so that users' tags, labels and file names can't drive the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in str(text))


def say(text: object = "", error: bool = False) -> None:
    click.echo(printable(text), err=error)


def warn(text: object) -> None:
    click.secho(f"Warning: {printable(text)}", fg="yellow", err=True)


def table(rows: Iterable[Sequence[object]], indent: str = "") -> str:
    cells = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join((indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells)


def size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
