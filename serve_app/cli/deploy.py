"""`tagserve deploy`"""

import shlex
from pathlib import Path

import click

from deployments.contract.errors import TagserveError
from deployments.contract.states import SERVING
from serve_app.cli import flags
from serve_app.cli.terminal import say, warn


@click.command("deploy")
@click.argument("files", nargs=-1, type=click.Path(exists=True, path_type=Path))
@flags.models_folder
@click.option("--tag", required=True, help="The model that gets a new version.")
@click.option("--wait/--no-wait", default=True, help="For the server's verdict.  [default: wait]")
@click.option("--verdicts-only", is_flag=True, help="Copy no FILES. Only store the server's verdicts.")
@flags.patience
@flags.server
def command(
    files: tuple[Path, ...],
    to: str,
    tag: str,
    wait: bool,
    verdicts_only: bool,
    timeout: float,
    url: str,
    ca_file: str | None,
) -> None:
    """Put FILES in place as the next version of a model, and wait until it serves.

    A folder among FILES gives its contents. Exits with 0 only if that version may take traffic.
    It also stores the gate's verdicts in the folder.
    """
    from serve_app.cli.status import check_serves, settled
    from serve_app.client import Client
    from serve_app.shipping.deploy import deploy
    from serve_app.shipping.folder import TagFolder

    if bool(files) == verdicts_only:
        raise click.UsageError("Name the FILES to deploy, or else pass --verdicts-only.")
    with Client(url, ca_file=ca_file) as client:
        if verdicts_only:
            (model,), folder = settled(client, tag, None, timeout), TagFolder(to, tag)
            if not folder.is_served_by(client):
                raise TagserveError(
                    "not_found", f"The server serves no version in {folder.location}. Check --to."
                )
            folder.store_verdicts(model["unstored_verdicts"])
            say(f"All of the server's verdicts are in {folder.location}/.verdicts.")
            return
        try:
            before = client.models().get(tag) if wait else None
        except TagserveError as error:
            raise TagserveError(
                error.code, f"{error} Nothing was copied. With no server, pass --no-wait."
            ) from None
        folder = TagFolder(to, tag)
        newest = max(found.versions) if (found := folder.scan()) else 0
        for each in before["versions"] if before else ():
            if each["state"] in SERVING and each["version"] > newest:
                message = f"The server serves {tag} v{each['version']}, which {folder.location} lacks."
                raise TagserveError("not_found", f"{message} Give --to the folder that it reads.")
        had_folders, version = folder.versions(), deploy(files, folder)
        if version == 2 and not had_folders:
            say(f"The model that was there is now version 1, in {folder.location}/1.")
        say(f"Version {version} is in {folder.location}/{version}.")
        if not wait:
            return
        (model,) = settled(client, tag, version, timeout)
        own = next((each for each in model["versions"] if each["version"] == version), None)
        if own and model["unstored_verdicts"]:  # `own` shows that the server reads this folder
            folder.store_verdicts(model["unstored_verdicts"])
            settled(client, tag, version, timeout)
    if own and (verdict := own["evaluation"]) and found and found.gate:
        if verdict["version"] != version:
            say(f"This is the same model as version {verdict['version']}, so it was not judged again.")
        labels = ["--labels", found.gate.labels] if found.gate.labels else []
        words = [tag, found.gate.photos, *labels, "--version", str(version), "--models", to]
        if (recipe := own["preprocessing"]) and recipe["origin"] == "--scale":
            words.append(f"--scale={recipe['scale']}")
        say(
            verdict["summary"]
            if verdict["passed"]
            else f"To see its mistakes: tagserve evaluate {shlex.join(words)}"
        )
    check_serves(model, version)
    if own and own["question"]:
        warn(own["question"])
    percent = model["traffic"].get(str(version), 0)
    more = f" To give it all: tagserve promote {shlex.join([tag, str(version), '--to', to])}"
    say(f"{tag} v{version} serves, and takes {percent:g}% of the traffic.{more * (not percent)}")
