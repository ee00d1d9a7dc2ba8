"""`tagserve demo`"""

import subprocess
from importlib.resources import files
from pathlib import Path
from typing import Any

import click

from deployments.contract.errors import TagserveError
from serve_app.cli import flags
from serve_app.cli.terminal import say, table


@click.command("demo")
@click.option(
    "--build-only",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Just write the models folder.",
)
@flags.listening
def command(build_only: Path | None, **options: Any) -> None:
    """Build some models and a pipeline, serve them, and ask about a photo."""
    from deployments.machine.lifeline import python_command
    from deployments.snapshots.cache import default_folder
    from serve_app.cli.narrator import Narrator
    from serve_app.launch.checks import Launch, check_launch
    from serve_app.launch.server import run_server

    folder = build_only or default_folder() / "demo"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TagserveError("bad_request", f"{folder} can't be made: {error.strerror}.") from None
    parsed = flags.server_options(flags.given(options) | {"models": str(folder)})
    if not build_only:
        check_launch(parsed, Launch())
    # In a process of its own, so that this one doesn't hold TensorFlow while it serves.
    builder, environment = python_command("serve_app.demo.build", str(folder))
    if subprocess.run(builder, env=environment).returncode:
        raise TagserveError("internal", "The demo models could not be built; see above.")
    if build_only:
        say(f"Serve them with: tagserve run {folder}")
        return

    has_animals = (folder / "animals").exists()
    tag, photo = (
        ("animals", files("serve_app.demo") / "cat.jpg")
        if has_animals
        else ("digits", folder / "digits/seven.png")
    )

    def ask() -> None:
        from serve_app.client import Client

        with Client(parsed.url) as client:
            answer = client[tag].predict(str(photo), top_k=3)
            boxes = client["numbers"].predict(page := folder / "numbers/page.png").boxes
        credit = " (photo by Stefan van der Walt, CC0)" if has_animals else ""
        say(f"\n{tag} on {photo.name}{credit}:")
        say(table(((f"{each.score:6.1%}", each.label) for each in answer.classes), indent="  "))
        found = " ".join(sorted(str(box.models["digits"].label) for box in boxes))
        say(f"\nThe pipeline numbers finds these digits on {page}: {found}")
        say("\nStill serving. Ctrl-C stops it.")

    run_server(parsed, Launch(), Narrator(parsed, str(photo), ask))
