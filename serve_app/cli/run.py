"""`tagserve run`"""

from typing import Any

import click

from serve_app.cli import flags


@click.command("run")
@click.argument("models")
@flags.listening
@click.option(
    "--address", metavar="RAY", help="Join this Ray cluster (HOST:PORT or auto) instead of starting one."
)
@click.option("--name", default="tagserve", show_default=True, help="The name of the Serve app.")
@click.option("--replace", is_flag=True, help="Take over an app of that name on the joined cluster.")
@click.option(
    "--routers", type=click.Choice(["every-node", "one"]), help="On a cluster.  [default: every-node]"
)
@click.option("--dashboard-port", type=click.IntRange(1, 65535), help="[default: 8265, or the next free one]")
@click.option("--poll-seconds", type=float, help="Between looks at MODELS.  [default: 1]")
@flags.hardware
@flags.limits
def command(
    address: str | None, name: str, replace: bool, dashboard_port: int | None, **options: Any
) -> None:
    """Serve the models in the folder or URI MODELS, and follow changes to it."""
    from deployments.contract.options import parse_options
    from serve_app.cli.narrator import Narrator
    from serve_app.server import Launch, run_server

    parsed = parse_options(flags.given(options), as_flags=True)
    run_server(parsed, Launch(address, dashboard_port, name, replace), Narrator(parsed))
