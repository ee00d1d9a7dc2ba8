"""`tagserve promote`"""

from contextlib import suppress
from typing import TYPE_CHECKING

import click

from deployments.contract.errors import TagserveError
from serve_app.cli import flags
from serve_app.cli.status import check_serves, settled
from serve_app.cli.terminal import say

if TYPE_CHECKING:
    from deployments.contract.source import Source, TagSources
    from serve_app.client import Client


@click.command("promote")
@click.argument("tag")
@click.argument("version", type=click.IntRange(0))
@flags.models_folder
@click.option("--percent", type=click.FloatRange(0, 100), help="Of the traffic.  [default: 100]")
@click.option("--shadow", is_flag=True, help="Give it no traffic, but copies of the requests.")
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

    def check(found: "TagSources", source: "Source") -> None:
        with Client(url, retries=0, ca_file=ca_file) as client:
            model = settled(client, tag, source.version, timeout)[0] if _serves(client, tag, found) else None
        folder.store_verdicts(model["unstored_verdicts"] if model else ())
        current = [each for each in model["versions"] if not each["outdated"]] if model else []
        if any(each["version"] == source.version and each["state"] != "draining" for each in current):
            check_serves(
                {"tag": tag, "versions": current},
                source.version,
                as_shadow=shadow and source.version == version,
            )
        else:
            check_in_folder(found, source)

    values = promote(folder, version, None if shadow else 100 if percent is None else percent, check)
    say(f"The settings of {tag} now say:\nversions:\n{as_yaml(values)}")
    say(f"To wait for the server: tagserve status {tag} --version {version} --wait --check")


def _serves(client: "Client", tag: str, found: "TagSources") -> bool:
    """Says whether a server answers there, and serves these very files."""
    with suppress(TagserveError):
        revisions = {each["revision"] for each in client[tag].describe()["versions"]}
        return any(each.revision in revisions for each in found.versions.values())
    return False
