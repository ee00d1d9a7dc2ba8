"""`tagserve promote`"""

import click

from serve_app.cli import flags
from serve_app.cli.terminal import say


@click.command("promote")
@click.argument("tag")
@click.argument("version", type=click.IntRange(0))
@flags.models_folder
@click.option("--percent", type=click.FloatRange(0, 100), help="Of the traffic.  [default: 100]")
@click.option("--shadow", is_flag=True, help="Give it no traffic, but copies of the requests.")
def command(tag: str, version: int, to: str, percent: float | None, shadow: bool) -> None:
    """Give VERSION the traffic of TAG, or a part of it. An older VERSION rolls back.

    It edits the model's settings, and a server follows them.
    """
    from serve_app.offline.editing import as_yaml
    from serve_app.shipping.folder import TagFolder
    from serve_app.shipping.promote import promote

    if shadow and percent is not None:
        raise click.UsageError("A shadow takes no traffic, so pass --shadow or --percent.")
    values = promote(TagFolder(to, tag), version, None if shadow else 100 if percent is None else percent)
    say(f"The settings of {tag} now say:\nversions:\n{as_yaml(values)}")
    say(f"To wait for the server: tagserve status {tag} --version {version} --wait --check")
