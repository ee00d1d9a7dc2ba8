"""`tagserve promote`"""

import click

from serve_app.cli import flags
from serve_app.cli.status import check_serves, settled
from serve_app.cli.terminal import say


@click.command("promote")
@click.argument("tag")
@click.argument("version", type=click.IntRange(0))
@flags.models_folder
@click.option("--percent", type=click.FloatRange(0, 100), help="Of the traffic.  [default: 100]")
@click.option("--shadow", is_flag=True, help="Give it no traffic, but copies of the requests.")
@flags.scale
@flags.patience
@flags.server
def command(
    tag: str,
    version: int,
    to: str,
    percent: float | None,
    shadow: bool,
    timeout: float,
    url: str,
    ca_file: str | None,
) -> None:
    """Give VERSION the traffic of TAG, or a part of it. An older VERSION rolls back.

    It edits the model's settings, and a server follows them. It refuses a version that is stopped, failed or
    missing. No server is needed, but one that serves this folder is asked.
    """
    from serve_app.client import Client
    from serve_app.offline.editing import as_yaml
    from serve_app.shipping.folder import TagFolder
    from serve_app.shipping.promote import check_in_folder, promote

    if shadow and percent is not None:
        raise click.UsageError("A shadow takes no traffic, so pass --shadow or --percent.")
    folder = TagFolder(to, tag)

    with Client(url, retries=0, ca_file=ca_file) as client:
        has_server = folder.is_served_by(client)

        def ask_server(number: int) -> bool:
            """Raises if the server refuses that version. Returns whether it has loaded it."""
            (model,) = settled(client, tag, number, timeout)
            folder.store_verdicts(model["unstored_verdicts"])
            own = [each for each in model["versions"] if each["version"] == number and not each["outdated"]]
            if own := [each for each in own if each["state"] != "draining"]:
                check_serves({"tag": tag, "versions": own}, number, as_shadow=shadow and number == version)
            return bool(own)

        def check(number: int) -> None:
            if not (has_server and ask_server(number)):
                check_in_folder(folder, number)
                unconfirmed.append(number)

        def confirm() -> None:
            """The server loads a version only once the settings name it."""
            unconfirmed[:] = [each for each in unconfirmed if not (has_server and ask_server(each))]

        unconfirmed: list[int] = []
        values = promote(
            folder, version, None if shadow else 100 if percent is None else percent, check, confirm
        )
    say(f"The settings of {tag} now say:\nversions:\n{as_yaml(values)}")
    if unconfirmed:
        say(f"No server has confirmed that version {unconfirmed[0]} passes its gate and fits its pipelines.")
    say(f"To wait for the server: tagserve status {tag} --version {version} --wait --check")
