"""`tagserve deploy`"""

from pathlib import Path

import click

from deployments.contract.errors import TagserveError
from deployments.contract.states import SERVING
from serve_app.cli import flags
from serve_app.cli.terminal import say


@click.command("deploy")
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@flags.models_folder
@click.option("--tag", required=True, help="The model that gets a new version.")
@click.option("--wait/--no-wait", default=True, help="For the server's verdict.  [default: wait]")
@flags.patience
@flags.server
def command(
    files: tuple[Path, ...], to: str, tag: str, wait: bool, timeout: float, url: str, ca_file: str | None
) -> None:
    """Put FILES in place as the next version of a model, and wait until it serves.

    A folder among FILES gives its contents. Exits with 0 only if that version serves.
    """
    from serve_app.cli.status import check_serves, settled
    from serve_app.client import Client
    from serve_app.shipping.deploy import check_has_versions, deploy
    from serve_app.shipping.folder import TagFolder

    with Client(url, ca_file=ca_file) as client:
        try:
            before = client.models().get(tag) if wait else None
        except TagserveError as error:
            raise TagserveError(
                error.code, f"{error} Nothing was copied. With no server, pass --no-wait."
            ) from None
        folder = TagFolder(to, tag)
        for each in before["versions"] if before else ():
            if each["state"] in SERVING and each["version"] > max(folder.versions(), default=0):
                check_has_versions(folder)
                message = f"The server serves {tag} v{each['version']}, which {folder.location} lacks."
                raise TagserveError("not_found", f"{message} Give --to the folder that it reads.")
        version = deploy(files, folder)
        say(f"Version {version} is in {folder.location}/{version}.")
        if not wait:
            return
        (model,) = settled(client, tag, version, timeout)
    check_serves(model, version)
    own = next(each for each in model["versions"] if each["version"] == version)
    if own["evaluation"]:
        say(own["evaluation"]["summary"])
    percent = model["traffic"].get(str(version), 0)
    say(
        f"{tag} v{version} serves, and takes {percent:g}% of the traffic."
        + " See `tagserve promote`." * (not percent)
    )
