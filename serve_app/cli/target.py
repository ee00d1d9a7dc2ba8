"""The model that `predict` and `bench` talk to, on a running server or on one of their own."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from deployments.contract.errors import TagserveError
from deployments.contract.states import ON_ITS_WAY
from serve_app.cli.status import POLL_SECONDS
from serve_app.cli.terminal import say, warn
from serve_app.client import Client
from serve_app.launch.local import serve_models


@contextmanager
def reach(
    tag: str, url: str, ca_file: str | None, models: str | None
) -> Iterator[tuple[Client, dict[str, Any]]]:
    """Yields a client and the model's description, once the model has loaded."""
    if models:
        location, options = _narrowest(models, tag)
        say(f"Loading {tag}.", error=True)
    with serve_models(location, **options) if models else Client(url, ca_file=ca_file) as client:
        if (about := client[tag].describe())["state"] in ON_ITS_WAY:
            say(f"Waiting for {tag} to load.", error=True)
        while about["state"] in ON_ITS_WAY:
            time.sleep(POLL_SECONDS)
            about = client[tag].describe()
        if about["state"] == "failed":
            raise TagserveError("load_failed", f"{tag} can't be loaded. {about['reason']}")
        if about["version"] is None:
            raise TagserveError("not_ready", f"{tag} is {about['state']}. Try again when it is ready.")
        if about["question"]:
            raise TagserveError("unknown_preprocessing", about["question"])
        for warning in about["warnings"]:
            warn(warning)
        yield client, about


def _narrowest(models: str, tag: str) -> tuple[str, dict[str, Any]]:
    """Returns the location and options that serve the tag, if possible without loading its neighbours."""
    from serve_app.offline import scan, scan_for

    tags = scan_for(models, tag)
    if any(source.settings.steps for source in tags[tag].versions.values()):
        return models, {}
    wanted = [source.revision for source in tags[tag].versions.values()]
    own_files = (file.path for source in tags[tag].versions.values() for file in source.files.values())
    for location in (f"{models.rstrip('/')}/{tag}", next(own_files, models)):
        with suppress(TagserveError, KeyError):
            if [each.revision for each in scan(location, one_model=True)[tag].versions.values()] == wanted:
                return location, {"model_name": tag}
    return models, {}
