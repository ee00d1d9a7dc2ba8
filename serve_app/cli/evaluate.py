"""`tagserve evaluate`"""

import json
import sys
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from deployments.contract.errors import LoadError, cause_of, listing
from serve_app.cli import flags
from serve_app.cli.terminal import say, table, warn

if TYPE_CHECKING:
    from deployments.evaluation.asking import ScoredVersion
    from deployments.evaluation.photos import Photos
    from serve_app.evaluation.run import Evaluation

_TOO_INACCURATE = 4
_MOST_CLASSES, _MOST_NAMES = 40, 5


@click.command("evaluate")
@click.argument("tag")
@click.argument("photos")
@click.option("--labels", metavar="CSV", help="File names with their classes or texts.")
@click.option("--version", type=int, help="[default: the one with most traffic; with --models, the newest]")
@click.option("--against", type=int, help="A version to compare with, on the same photos.")
@click.option("--report", type=click.Path(dir_okay=False, path_type=Path), help="Write a page of HTML.")
@click.option(
    "--min-accuracy", type=click.FloatRange(0, 1), help=f"Exit with {_TOO_INACCURATE} below this, as in 0.9."
)
@flags.as_json
@flags.target
def command(
    tag: str,
    photos: str,
    labels: str | None,
    version: int | None,
    against: int | None,
    report: Path | None,
    min_accuracy: float | None,
    as_json: bool,
    url: str,
    ca_file: str | None,
    models: str | None,
) -> None:
    """Measure the model TAG on the folder PHOTOS, as it is served.

    The labels come from a folder per class, or from a CSV file. Without labels, --against gives
    the agreement of two versions.
    """
    import asyncio

    from deployments.evaluation.photos import Photos
    from serve_app.evaluation.targets import in_folder, on_server

    if report and not report.absolute().parent.is_dir():
        raise click.UsageError(f"There is no folder {report.parent} for the report. Make it first.")
    target = (
        in_folder(models, tag, version, against) if models else on_server(url, ca_file, tag, version, against)
    )
    evaluation = asyncio.run(_evaluate(target, Photos(photos, labels), min_accuracy is not None))
    figures: dict[str, Any] = {"model": tag} | evaluation.figures()
    if as_json:
        click.echo(json.dumps(figures, indent=2))
    else:
        _print(evaluation, figures)
    if report:
        from serve_app.evaluation.report import render

        try:
            report.write_text(render(tag, evaluation), "utf-8", errors="replace")
        except OSError as error:
            raise LoadError(f"{report} can't be written: {cause_of(error)}. Choose another place.") from None
        say(f"\nThe report is in {report}.", error=True)
    if min_accuracy is not None and figures["unusable"] >= figures["photos"]:
        message = f"--min-accuracy is not met, since {figures['unusable']:,} of the photos are no images"
        say(f"{message} and only {figures['photos']:,} were scored. Replace or remove them.", error=True)
        sys.exit(_TOO_INACCURATE)
    if min_accuracy is not None and figures["accuracy"] < min_accuracy:
        say(f"The accuracy, {figures['accuracy']:.2%}, is below {min_accuracy:.2%}.", error=True)
        sys.exit(_TOO_INACCURATE)


async def _evaluate(
    target: AbstractAsyncContextManager[list["ScoredVersion"]], photos: "Photos", needs_accuracy: bool
) -> "Evaluation":
    from tqdm import tqdm

    from serve_app.evaluation.run import Evaluation

    async with target as versions:
        evaluation = Evaluation(versions, photos)
        total = await evaluation.read_labels()
        for text in (*evaluation.warnings, *evaluation.notes):
            warn(text)
        if needs_accuracy and not evaluation.scores:
            raise LoadError("--min-accuracy needs labelled photos, and a model that gives classes or text.")
        with tqdm(total=total, unit=" photos", disable=None, dynamic_ncols=True, leave=False) as bar:
            await evaluation.run(bar.update)
    return evaluation


def _print(evaluation: "Evaluation", figures: dict[str, Any]) -> None:
    from serve_app.evaluation import wording

    say(f"{figures['model']} v{figures['version']} on {figures['photos']:,} photos.")
    for sentence in wording.left_out(figures):
        say(sentence)
    for each in evaluation.examples("unusable")[:_MOST_NAMES]:
        warn(f"{each.photo}: {each.said[0]}")
    if rows := wording.headlines(figures):
        say("\n" + table([("", *(f"v{each.version}" for each in evaluation.versions)), *rows]))
    if classes := wording.worst_first(figures):
        cells = [
            (
                each["label"],
                each["photos"],
                wording.percent(each["precision"]),
                wording.percent(each["recall"]),
            )
            for each in classes[:_MOST_CLASSES]
        ]
        say("\n" + table([("CLASS", "PHOTOS", "PRECISION", "RECALL"), *cells]))
        if len(classes) > _MOST_CLASSES:
            say(f"Those are the worst of {len(classes):,} classes. --json and --report have them all.")
    if sentences := wording.comparison(figures):
        say("\n" + "\n".join(sentences))
    groups = {"fixed": "Fixed", "broke": "Broke"} if evaluation.scores else {"differ": "They differ on"}
    for group in (group for group in groups if evaluation.counts[group]):
        more = ", ..." * (evaluation.counts[group] > _MOST_NAMES)
        say(f"{groups[group]}: {listing(figures['examples'][group][:_MOST_NAMES])}{more}")
