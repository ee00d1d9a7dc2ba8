"""`tagserve calibrate`"""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from deployments.contract.errors import LoadError
from serve_app.cli import flags
from serve_app.cli.terminal import say, table, warn

if TYPE_CHECKING:
    from serve_app.calibration.run import Calibration
    from serve_app.calibration.shortcuts import Shortcut


@click.command("calibrate")
@click.argument("model")
@click.argument("photos", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--labels",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A CSV of file names and classes.",
)
@click.option(
    "--limit", type=click.IntRange(4), default=200, show_default=True, help="Use at most this many photos."
)
@click.option(
    "--write", is_flag=True, help="Put the recipe in the model's settings, if the photos single one out."
)
@click.option("--shortcuts/--no-shortcuts", default=True, help="Also measure fast_decode, reduced and int8.")
@flags.as_json
def command(
    model: str, photos: Path, labels: Path | None, limit: int, write: bool, shortcuts: bool, as_json: bool
) -> None:
    """Find the preprocessing that MODEL was trained with, from a few dozen PHOTOS.

    Labels are optional and help: a folder per class, or --labels.
    """
    from serve_app import offline
    from serve_app.calibration.run import REPLACED, calibrate
    from serve_app.calibration.shortcuts import measure_int8, measure_shortcuts
    from serve_app.offline.editing import edited, replace_file

    if write and "://" in model:
        raise LoadError("--write needs a local model. Run without it, and paste the settings in.")
    source = offline.find_source(model)
    result = calibrate(source, model, photos, labels, limit, _progress)
    recipe = result.recipe
    if source.settings.image.preset or source.inherits_settings:
        recipe = {"mean": [0], "std": [1]} | recipe  # or theirs would still apply
    found = source, dict.fromkeys(REPLACED) | recipe, result.photos
    measured = [*measure_shortcuts(*found), measure_int8(*found)] if shortcuts else []
    if as_json:
        click.echo(json.dumps(_as_json(result, recipe, measured), indent=2))
    else:
        _report(result, recipe, measured)
    if write and not result.conclusive:
        raise LoadError("Nothing was written, because the photos don't single out one recipe.")
    if write:
        path = Path(source.settings_file)
        replace_file(
            path, edited(path.read_bytes() if path.exists() else b"", path.name, "image", recipe, REPLACED)
        )
        say(f"Written to {source.settings_file}", error=as_json)


def _progress(candidates: list[Any]) -> Iterator[Any]:
    with click.progressbar(
        candidates, label="Trying recipes", file=sys.stderr, hidden=not sys.stderr.isatty()
    ) as bar:
        yield from bar


def _as_json(result: "Calibration", recipe: dict[str, Any], shortcuts: list["Shortcut"]) -> dict[str, Any]:
    return {
        "image": recipe,
        "conclusive": result.conclusive,
        "photos": len(result.photos),
        "labelled": result.labelled,
        "candidates": [
            {"name": each.candidate.name, "image": each.candidate.settings}
            | {key: getattr(each, key) for key in ("distance", "log_likelihood", "accuracy", "tied")}
            for each in result.ranking
        ],
        "filters": [{"name": each.candidate.name, "accuracy": each.accuracy} for each in result.filters],
        "shortcuts": [asdict(each) for each in shortcuts],
        "notes": result.notes,
    }


def _report(result: "Calibration", recipe: dict[str, Any], shortcuts: list["Shortcut"]) -> None:
    from serve_app.offline.editing import as_yaml

    def cell(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    for note in result.notes:
        warn(note)
    say(f"{len(result.photos)} photos, {'with' if result.labelled else 'without'} labels. Best first:\n")
    rows = [
        (
            each.candidate.name,
            cell(each.distance, ".2f"),
            cell(each.log_likelihood, ".2f"),
            cell(each.accuracy, ".0%"),
        )
        for each in result.ranking
    ]
    say(table([("RECIPE", "BATCH NORM DISTANCE", "LOG-LIKELIHOOD", "ACCURACY"), *rows]))
    if ties := [each.candidate.name for each in result.ranking if each.tied]:
        advice = "Add more photos." if result.labelled else "Label them: a folder per class, or --labels."
        why = "" if result.has_batch_norm else " The model has no batch norm to compare with."
        say(f"\nThese photos can't tell the first from: {'; '.join(ties)}.{why} {advice}")
    if any(each.gave_way for each in result.ranking):
        say("\nThese photos can't tell RGB from BGR, so the usual order for this scale is taken.")
    if result.filters:
        accuracies = ", ".join(f"{each.candidate.name} {each.accuracy:.0%}" for each in result.filters)
        verdict = (
            "" if "filter" in recipe else f" None is clearly better than {result.filters[0].candidate.name}."
        )
        say(f"\nAccuracy by resize filter: {accuracies}.{verdict}")
    say(f"\n{'The recipe' if result.conclusive else 'The likeliest recipe'}:\n\nimage:\n{as_yaml(recipe)}")
    filters = "" if result.filters else ", nor without labels one filter from another"
    say(f"Photos can't tell crop from stretch{filters}. The training code can.")
    for each in shortcuts:
        if each.reason:
            say(f"`{each.setting}` would not be used: {each.reason}.")
        elif each.rechecked is not None:
            say(
                f"`{each.setting}` gives the same class for {each.agreement:.1%} of the photos set aside, "
                f"and rechecks {each.rechecked:.0%}. The engine then has {each.speedup:.2f}x the speed."
            )
        elif each.agreement is None:
            say(f"`{each.setting}` has no effect on this model on this CPU.")
        else:
            say(
                f"`{each.setting}` gives the same answer for {each.agreement:.1%} of these photos, "
                f"at {each.speedup:.2f}x the speed."
            )
