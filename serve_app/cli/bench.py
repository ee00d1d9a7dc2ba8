"""`tagserve bench`"""

import json
from dataclasses import asdict
from itertools import islice
from typing import TYPE_CHECKING

import click

from deployments.contract.errors import TagserveError
from serve_app.cli import flags
from serve_app.cli.terminal import say, table, warn

if TYPE_CHECKING:
    from serve_app.bulk.load import LoadResult

_MOST_PHOTOS = 256
_NEARLY = 0.95
_LEGEND = """
Times are in milliseconds; the last five are means. QUEUE is waiting and the trip to the replica,
DECODE is per image, ENGINE is per batch, and OTHER is the network and this command."""


def _counts(context: click.Context, parameter: click.Parameter, text: str) -> list[int]:
    return [click.IntRange(1, 1000)(part, parameter, context) for part in text.split(",")]


@click.command("bench")
@click.argument("tag")
@click.argument("photos", nargs=-1, required=True)
@click.option("--clients", default="1,4,16,64", show_default=True, callback=_counts, help="Counts to try.")
@click.option("--seconds", type=click.FloatRange(0.1, 3600), default=5, show_default=True, help="For each.")
@flags.target
@flags.as_json
def command(
    tag: str,
    photos: tuple[str, ...],
    clients: list[int],
    seconds: float,
    url: str,
    ca_file: str | None,
    models: str | None,
    as_json: bool,
) -> None:
    """Measure the model TAG on PHOTOS: throughput, latency, and where the time goes."""
    import asyncio

    from serve_app.bulk.files import find_files, none_found
    from serve_app.bulk.load import measure
    from serve_app.cli.target import reach

    files, good, found = list(islice(find_files(photos), _MOST_PHOTOS)), [], []
    if not files:
        raise none_found(photos)
    with reach(tag, url, ca_file, models) as (client, about):
        for file, answer in zip(files, client[tag].predict_many(files), strict=True):
            if isinstance(answer, TagserveError):
                warn(f"{file.name} is left out. {answer.message}")
            else:
                good.append(file.read())
        if not good:
            raise TagserveError("bad_image", f"{tag} answers none of these photos. Name others.")
        for count in clients:
            say(f"Measuring {count} at once.", error=True)
            found.append(asyncio.run(measure(client.url, ca_file, tag, good, count, seconds)))
    if as_json:
        facts = {"model": tag, "version": about["version"], "engine": about["engine"], "photos": len(good)}
        click.echo(json.dumps(facts | {"measurements": list(map(asdict, found))}, indent=2))
    else:
        say(f"\n{tag} v{about['version']} on {about['engine']}, {len(good)} photos\n\n{_report(found)}")


def _report(found: list["LoadResult"]) -> str:
    names = ["clients", "images/s", *found[0].latency_ms, "batch", *found[0].stage_ms]
    rows = [list(map(str.upper, names))]
    for each in found:
        figures = (
            each.images_per_second,
            *each.latency_ms.values(),
            each.batch_size,
            *each.stage_ms.values(),
        )
        rows.append([str(each.clients), *(f"{figure:.1f}" for figure in figures)])
    peak = max(each.images_per_second for each in found)
    enough = min(each.clients for each in found if each.images_per_second >= _NEARLY * peak)
    lines = [
        table(rows),
        _LEGEND,
        f"The best rate is {peak:.0f} images/s, and {enough} at once come within 5%.",
    ]
    if (stages := found[0].stage_ms)["decode"] > stages["engine"]:
        lines.append("Decoding takes longer than the model. For large JPEGs, try `image.fast_decode`.")
    if refused := sum(each.refused for each in found):
        lines.append(f"{refused} requests were refused, because the model's queue was full.")
    return "\n".join(lines)
