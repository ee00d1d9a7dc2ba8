"""Opens models for the commands that need no server, with the code that the server uses."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from deployments.contract.errors import LoadError, TagserveError, listing, suggestion
from deployments.contract.options import parse_options
from deployments.contract.request import Item
from deployments.contract.source import Source, TagSources
from deployments.machine.devices import Device
from deployments.machine.libraries import quietly
from deployments.machine.store import open_store
from deployments.model import startup
from deployments.prepare.samples import sample_extra_inputs
from deployments.prepare.scaling.pictures import PHOTOS
from deployments.prepare.staging import prepare_source
from deployments.snapshots.cache import Cache
from deployments.snapshots.snapshot import Snapshot
from deployments.sources.policy import Tag, decide
from deployments.sources.scan import Scanner


def scan(location: str, one_model: bool = False) -> dict[str, TagSources]:
    scanner = Scanner(open_store(location))
    try:
        return with_scale(scanner.scan_one() if one_model else scanner.scan())
    except OSError as error:
        raise LoadError(f"{location} can't be read: {error.strerror or 'it is not there'}.") from None


def with_scale(tags: dict[str, TagSources]) -> dict[str, TagSources]:
    """Applies `$TAGSERVE_SCALE`, as a server would."""
    scale = parse_options({"models": "."}, as_flags=True).scale
    return {tag: each.with_scale(scale) for tag, each in tags.items()}


def scan_for(location: str, tag: str) -> dict[str, TagSources]:
    """Scans a models folder, and raises unless it has that tag."""
    if tag not in (tags := scan(location)):
        message = f"{location} has no model {tag!r}. The tags are: {listing(tags)}.{suggestion(tag, tags)}"
        raise TagserveError("unknown_model", message)
    return tags


def served_sources(sources: TagSources) -> list[Source]:
    """Returns the versions that a server would load, newest first."""
    return decide(Tag(sources)).load


def find_source(model: str) -> Source:
    """Returns the newest version that `model` would serve. It is a file, or a model's or version's folder."""
    for sources in scan(model, one_model=True).values():
        return (served_sources(sources) or [sources.versions[max(sources.versions)]])[0]
    inside = list(scan(model))
    advice = (
        f"It holds {', '.join(inside)}: name one of those." if inside else "Name a model's file or folder."
    )
    raise LoadError(f"{model} is not a model. {advice}")


@contextmanager
def prepared(source: Source) -> Iterator[Snapshot]:
    snapshot, pin = prepare_source(source, Cache())
    with pin:
        yield snapshot


def start_on_cpu(snapshot: Snapshot, source: Source) -> startup.Started:
    """Loads a model on the CPU, warms it up and runs its examples, as a replica would."""
    (device := Device.cpu()).hide_other_cards()
    with quietly():
        return startup.start(snapshot, device, source.settings.batch.max_size, math.inf)


def try_photos(snapshot: Snapshot, started: startup.Started) -> None:
    """Raises if the model answers none of some real photos, of sizes that probing never tried."""
    manifest, failure = snapshot.manifest, None
    for path in PHOTOS if manifest.default.recipe else ():
        others = sample_extra_inputs(0, manifest.default)
        try:
            started.runner.answer(
                Item(manifest.default_signature, path.read_bytes(), 1, False, 1, 0, extra_inputs=others)
            )
            return
        except TagserveError as error:
            failure = failure or error
    if failure:
        raise LoadError(f"The model loads, but fails on each of {len(PHOTOS)} ordinary photos. {failure}")
