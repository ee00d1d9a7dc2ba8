"""Flags that several commands share. A flag left out takes the default of `ServerOptions`."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])


def _together(*flags: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return apply


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, ())}


listening = _together(
    click.option("--host", help="Address to listen on.  [default: 127.0.0.1]"),
    click.option("--http-port", type=int, help="[default: 8501]"),
)
hardware = _together(
    click.option("--gpus", type=int, help="Cards to use; 0 for none.  [default: all]"),
    click.option(
        "--gpu-memory", metavar="SIZE", help="Of each card, such as 16GiB.  [default: ask the driver]"
    ),
    click.option("--memory-mb", type=float, help="What loaded models may take in all.  [default: 3/4 of it]"),
)
limits = _together(
    click.option("--timeout", type=float, help="Seconds for a request that sets none.  [default: 120]"),
    click.option("--hang-seconds", type=float, help="Replace a replica stuck this long.  [default: 300]"),
    click.option("--max-queue-rows", type=int, help="Per model; past it, refuse.  [default: 2048]"),
    click.option("--max-queue-mb", type=float, help="Per model; past it, refuse.  [default: 1024]"),
    click.option("--max-body-mb", type=float, help="Per request.  [default: 512]"),
    click.option("--max-megapixels", type=float, help="Per image.  [default: 120]"),
    click.option("--cache-mb", type=float, help="For snapshots of models not in use.  [default: 10240]"),
)
server = _together(
    click.option(
        "--url", default="http://127.0.0.1:8501", show_default=True, envvar="TAGSERVE_URL", help="The server."
    ),
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
