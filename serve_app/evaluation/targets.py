"""The versions to evaluate: on a running server, or loaded into this process."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from deployments.contract.errors import TagserveError, listing
from deployments.contract.request import PredictionOrError
from deployments.contract.states import SERVING
from deployments.evaluation.asking import TIMEOUT_SECONDS, ScoredVersion, ask_through
from serve_app.client import AsyncClient, AsyncModel


@asynccontextmanager
async def on_server(
    url: str, ca_file: str | None, tag: str, version: int | None, against: int | None
) -> AsyncIterator[list[ScoredVersion]]:
    async with AsyncClient(url, ca_file=ca_file) as client:
        about = await client[tag].describe()
        if version is None and (version := about["version"]) is None:
            raise TagserveError(
                "not_ready", f"{tag} is {about['state']}. {about['reason'] or 'Try again shortly.'}"
            )
        yield [_served(client[tag], about, each) for each in _numbers(version, against)]


@asynccontextmanager
async def in_folder(
    models: str, tag: str, version: int | None, against: int | None
) -> AsyncIterator[list[ScoredVersion]]:
    """Loads the versions into this process, whatever the gate or the `versions` setting says of them."""
    from serve_app.offline import scan_for
    from serve_app.offline.folder import Folder

    tags = scan_for(models, tag)
    numbers = _numbers(max(tags[tag].versions) if version is None else version, against)
    for number in (number for number in numbers if number not in tags[tag].versions):
        message = f"{tag} has no version {number}. It has: {listing(sorted(tags[tag].versions))}."
        raise TagserveError("unknown_version", message)
    with Folder(tags) as folder:
        folder.open(tag, numbers)
        dispatcher = folder.dispatcher
        dispatcher.update(folder.table)
        endpoints = {each: dispatcher.resolver.resolve(tag, each)[1].manifest.default for each in numbers}
        yield [
            ScoredVersion(
                number,
                each.readout.kind,
                bool(each.readout.labels),
                ask_through(dispatcher.dispatch, tag, number),
                each.warnings,
            )
            for number, each in endpoints.items()
        ]


def _numbers(version: int, against: int | None) -> list[int]:
    if against == version:
        message = (
            f"Version {version} is the one that is evaluated. Name the other with --version or --against."
        )
        raise TagserveError("bad_request", message)
    return [version] if against is None else [version, against]


def _served(model: AsyncModel, about: dict[str, Any], version: int) -> ScoredVersion:
    loaded = {
        each["version"]: each for each in about["versions"] if each["role"] and each["state"] in SERVING
    }
    if version not in loaded:
        raise TagserveError(
            "unknown_version",
            f"The server does not serve {model.tag} version {version}, but: {listing(sorted(loaded))}. "
            "Pass --models with its folder, which loads any version.",
        )

    async def ask(images: list[bytes], top_k: int, threshold: float | None) -> list[PredictionOrError]:
        answers = await model.predict_many(
            images, version=version, top_k=top_k, threshold=threshold, timeout=TIMEOUT_SECONDS
        )
        return [each if isinstance(each, TagserveError) else dict(each.data) for each in answers]

    output = loaded[version]["output"]
    return ScoredVersion(
        version, output["kind"], bool(output["labels"]), ask, tuple(loaded[version]["warnings"])
    )
