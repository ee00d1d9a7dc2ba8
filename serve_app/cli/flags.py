"""Flags that several commands share. A flag left out takes the default of `ServerOptions`."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from deployments.contract.errors import TagserveError
from serve_app.cli.terminal import warn

if TYPE_CHECKING:
    from deployments.contract.options import ServerOptions

Command = TypeVar("Command", bound=Callable[..., Any])


def _together(*flags: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return apply


def _split_lists(ctx: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    """Splits each value at commas and spaces, since a variable can't be repeated as a flag can."""
    return tuple(" ".join(values).replace(",", " ").split())


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, ())}


def server_options(values: dict[str, Any]) -> "ServerOptions":
    """Parses the flags. If --http-port is given and gRPC's usual port is taken, gRPC gets a free one."""
    from deployments.contract.options import ServerOptions, parse_options
    from deployments.machine.sockets import bind
    from serve_app.launch.cluster import free_port

    usual = ServerOptions(models=".")
    if "grpc_port" not in values and values.get("http_port", usual.http_port) != usual.http_port:
        try:
            bind(values.get("host", usual.host), usual.grpc_port, shared=False).close()
            taken = usual.grpc_port in (values["http_port"], values.get("tcp_port"))
        except TagserveError:
            taken = True
        if taken:
            values = values | {"grpc_port": free_port()}
            warn(f"Port {usual.grpc_port} is in use, so gRPC takes {values['grpc_port']}. See --grpc-port.")
    return parse_options(values, as_flags=True)


listening = _together(
    click.option("--host", help="Address to listen on.  [default: 127.0.0.1]"),
    click.option("--http-port", type=int, help="[default: 8501]"),
    click.option("--grpc-port", type=int, help="0 for none.  [default: 8500]"),
    click.option("--tcp-port", type=int, help="For raw TCP frames.  [default: none]"),
    click.option(
        "--anonymous/--no-anonymous", default=None, help="Let other machines and sites call with no key."
    ),
)
access = _together(
    click.option(
        "--api-key-file", metavar="FILE", help="Keys for callers, one a line. Or $TAGSERVE_API_KEY."
    ),
    click.option("--admin-key-file", metavar="FILE", help="Keys for model control. Or $TAGSERVE_ADMIN_KEY."),
    click.option(
        "--allow-model-control/--no-allow-model-control",
        default=None,
        help="Take load, unload and reload calls.",
    ),
    click.option("--tls-cert", metavar="FILE", help="A PEM certificate, for all ports."),
    click.option("--tls-key", metavar="FILE", help="Its private key."),
    click.option(
        "--cors-origin",
        metavar="URL",
        multiple=True,
        callback=_split_lists,
        help="Let this site's pages call. Repeatable.",
    ),
)
logs = _together(
    click.option(
        "--log-level",
        type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
        help="[default: info]",
    ),
    click.option("--log-format", type=click.Choice(["text", "json"]), help="[default: text]"),
    click.option("--access-log", metavar="FILE", help="Append a line of JSON for each request."),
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
    click.option(
        "--request-memory-mb",
        type=float,
        help="For large images, and again for replies.  [default: 1024, and 1/16 of the memory]",
    ),
    click.option("--max-body-mb", type=float, help="Per request.  [default: 1024]"),
    click.option("--max-megapixels", type=float, help="Per image.  [default: 120]"),
    click.option("--max-images", type=int, help="Per request.  [default: 10000]"),
    click.option("--max-tensor-elements", type=int, help="Per request.  [default: 250000000]"),
    click.option("--max-json-depth", type=int, help="[default: 64]"),
    click.option("--header-timeout", type=float, help="Seconds to send a request's header.  [default: 20]"),
    click.option(
        "--idle-timeout", type=float, help="Seconds that a connection may be silent.  [default: 75]"
    ),
    click.option("--cache-mb", type=float, help="For snapshots of models not in use.  [default: 10240]"),
)
server = _together(
    click.option(
        "--url", default="http://127.0.0.1:8501", show_default=True, envvar="TAGSERVE_URL", help="The server."
    ),
    click.option("--ca-file", metavar="FILE", envvar="TAGSERVE_CA_FILE", help="A certificate to trust."),
)
_SCALE_HELP = "The scale of each model whose files and settings don't give one."
_SCALES = click.Choice(["0..1", "-1..1", "0..255"])


def _export_scale(ctx: click.Context, flag: click.Parameter, scale: str | None) -> None:
    """Passes it on as the variable, which every scan of a folder reads, also in a server that we start."""
    if scale:
        os.environ["TAGSERVE_SCALE"] = scale


server_scale = click.option("--scale", type=_SCALES, help=_SCALE_HELP)
scale = click.option(
    "--scale",
    type=_SCALES,
    envvar="TAGSERVE_SCALE",
    expose_value=False,
    callback=_export_scale,
    help=_SCALE_HELP,
)
target = _together(
    server,
    scale,
    click.option("--models", metavar="DIR", help="Use no running server, but load TAG from this folder."),
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
models_folder = click.option("--to", required=True, metavar="MODELS", help="The models folder, or its URI.")
patience = click.option(
    "--timeout", type=float, default=3600, show_default=True, help="Seconds to wait at most."
)
