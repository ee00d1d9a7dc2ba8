"""`tagserve run`"""

from typing import Any

import click

from serve_app.cli import flags
from serve_app.cli.tf_serving_flags import TakingTfServingFlags, with_docker_variables


@click.command("run", cls=TakingTfServingFlags)
@click.argument("models", required=False)
@flags.listening
@flags.access
@click.option(
    "--address", metavar="RAY", help="Join this Ray cluster (HOST:PORT or auto) instead of starting one."
)
@click.option("--name", default="tagserve", show_default=True, help="The name of the Serve app.")
@click.option("--replace", is_flag=True, help="Take over an app of that name on the joined cluster.")
@click.option(
    "--routers", type=click.Choice(["every-node", "one"]), help="On a cluster.  [default: every-node]"
)
@click.option("--dashboard-port", type=click.IntRange(1, 65535), help="[default: 8265, or the next free one]")
@click.option("--poll-seconds", type=float, help="Between looks at MODELS; 0 looks once.  [default: 1]")
@click.option("--model-name", metavar="TAG", help="Serve MODELS as one model, with this tag.")
@click.option("--model-config-file", metavar="FILE", help="Serve what this TensorFlow Serving config lists.")
@click.option("--config-poll-seconds", type=float, help="Between looks at that file.  [default: look once]")
@click.option(
    "--replay-warmup/--no-replay-warmup", default=None, help="A SavedModel's warm-up file.  [default: replay]"
)
@click.option("--batch-max-size", type=int, help="For models whose settings give none.  [default: 32]")
@click.option("--batch-wait-ms", type=float, help="For models whose settings give none.  [default: 0]")
@click.option("--threads", type=int, help="The most cores for one replica.  [default: all]")
@flags.hardware
@flags.limits
def command(
    address: str | None, name: str, replace: bool, dashboard_port: int | None, **options: Any
) -> None:
    """Serve the models in the folder or URI MODELS, and follow changes to it.

    TensorFlow Serving's flags work too, such as --model_base_path and --rest_api_port.
    """
    from serve_app.cli.narrator import Narrator
    from serve_app.launch.server import Launch, run_server

    parsed = flags.server_options(with_docker_variables(flags.given(options)))
    run_server(parsed, Launch(address, dashboard_port, name, replace), Narrator(parsed))
