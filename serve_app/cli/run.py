"""`tagserve run`"""

from typing import Any

import click

from serve_app.cli import config, flags
from serve_app.cli.terminal import warn
from serve_app.cli.tf_serving_flags import TakingTfServingFlags, with_docker_variables


class _Run(TakingTfServingFlags, config.Configurable):
    pass


@click.command("run", cls=_Run)
@click.argument("models", required=False)
@config.option
@flags.listening
@flags.access
@flags.logs
@click.option(
    "--address", metavar="RAY", help="Join this Ray cluster (HOST:PORT or auto) instead of starting one."
)
@click.option("--name", default="tagserve", show_default=True, help="The name of the Serve app.")
@click.option("--replace/--no-replace", help="Take over an app of that name on the joined cluster.")
@click.option(
    "--routers", type=click.Choice(["every-node", "one"]), help="On a cluster.  [default: every-node]"
)
@click.option("--routers-per-node", type=int, help="They share the ports.  [default: one for every 8 cores]")
@click.option("--dashboard/--no-dashboard", default=True, help="Ray's dashboard.  [default: dashboard]")
@click.option("--dashboard-port", type=click.IntRange(1, 65535), help="[default: 8265, or the next free one]")
@click.option(
    "--poll-seconds", type=float, help="Between looks at MODELS; 0 looks once.  [default: 1; 30 for a bucket]"
)
@click.option("--model-name", metavar="TAG", help="Serve MODELS as one model, with this tag.")
@click.option("--model-config-file", metavar="FILE", help="Serve what this TensorFlow Serving config lists.")
@click.option("--config-poll-seconds", type=float, help="Between looks at that file.  [default: look once]")
@click.option(
    "--replay-warmup/--no-replay-warmup", default=None, help="A SavedModel's warm-up file.  [default: replay]"
)
@click.option("--batch-max-size", type=int, help="For models whose settings give none.  [default: 32]")
@click.option("--batch-wait-ms", type=float, help="For models whose settings give none.  [default: 0]")
@click.option("--threads", type=int, help="The most cores for one replica.  [default: all]")
@flags.server_scale
@flags.hardware
@flags.limits
@click.pass_context
def command(ctx: click.Context, /, **options: Any) -> None:
    """Serve the models in the folder or URI MODELS, and follow changes to it.

    Each flag can also come from a variable, as in TAGSERVE_HTTP_PORT, or from --config: the command line
    wins over a variable, and a variable over the file.

    TensorFlow Serving's flags work too, such as --model_base_path and --rest_api_port.
    """
    from serve_app.cli.narrator import Narrator
    from serve_app.launch.checks import Launch
    from serve_app.launch.server import run_server

    launch = Launch(**{name: options.pop(name) for name in Launch.model_fields})
    with config.naming_origins(ctx):
        parsed = flags.server_options(_with_models(ctx, flags.given(options)))
    run_server(parsed, launch, Narrator(parsed))


def _with_models(ctx: click.Context, options: dict[str, Any]) -> dict[str, Any]:
    """Adds the models that Docker's variables name, by rules that are not click's. They win over the file."""
    in_file = {name: options.pop(name) for name in ("models", "model_name") if config.is_from_file(ctx, name)}
    options = in_file | with_docker_variables(options)
    if "models" in in_file and in_file["models"] != options["models"]:  # our image sets a variable
        variables = "$TAGSERVE_MODELS, $MODEL_NAME and $MODEL_BASE_PATH"
        warn(f"Serving {options['models']}, because {variables} win over `models` in the config.")
    return options
