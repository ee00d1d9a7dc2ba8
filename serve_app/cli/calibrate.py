"""`tagserve calibrate`"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from deployments.contract.errors import LoadError
from serve_app.cli import flags
from serve_app.cli.terminal import printable, say

if TYPE_CHECKING:
    from deployments.contract.source import Source
    from serve_app.calibration.outcome import Calibration


@click.command("calibrate")
@click.argument("model")
@click.argument("photos", required=False)
@click.option(
    "--code",
    type=click.Path(exists=True, path_type=Path),
    help="The code that trained it: a file or a folder.",
)
@click.option("--labels", metavar="CSV", help="File names with their classes.")
@click.option(
    "--limit", type=click.IntRange(4), default=200, show_default=True, help="Use at most this many photos."
)
@click.option("--write", is_flag=True, help="Put what is known in the model's settings.")
@click.option(
    "--shortcuts/--no-shortcuts",
    default=True,
    help="With PHOTOS, also measure fast_decode, reduced and fast.",
)
@flags.as_json
def command(
    model: str,
    photos: str | None,
    code: Path | None,
    labels: str | None,
    limit: int,
    write: bool,
    shortcuts: bool,
    as_json: bool,
) -> None:
    """Settle the preprocessing that MODEL was trained with.

    It reads the training code, and never runs it. PHOTOS with a folder per class, or with --labels, rule out
    recipes that do clearly worse. On a terminal, it asks you about what is left.
    """
    from serve_app import offline
    from serve_app.calibration.questions import ask_about_classes, ask_about_recipe
    from serve_app.calibration.run import REPLACED, calibrate
    from serve_app.calibration.sample import Sample
    from serve_app.calibration.shortcuts import measure_fast, measure_shortcuts
    from serve_app.cli import calibrate_report as report

    if write and "://" in model:
        raise LoadError("--write needs a local model. Run without it, and paste the settings in.")
    if labels and not photos:
        raise click.UsageError("--labels needs the PHOTOS that it labels.")
    scratch = click.get_current_context().with_resource(tempfile.TemporaryDirectory())
    sample = Sample(photos, labels, Path(scratch)) if photos else None
    source = offline.find_source(model)
    result = calibrate(source, code, sample, limit, _progress)
    if not as_json:
        report.show_evidence(result)
        if sys.stdin.isatty():
            if not result.origin:
                ask_about_recipe(result, _ask)
            ask_about_classes(result, _ask)
    settings = {"image": _image_settings(result, source), "output": result.output}
    found = source, dict.fromkeys(REPLACED) | settings["image"], result.photos
    measured = (
        [*measure_shortcuts(*found), measure_fast(*found)] if shortcuts and photos and result.origin else []
    )
    if as_json:
        click.echo(json.dumps(settings | report.as_json(result, measured), indent=2))
    else:
        report.show_outcome(result, settings, source)
        report.show_shortcuts(measured)
    if write and any(settings.values()):
        _write(Path(source.settings_file), settings, REPLACED if result.origin else ())
        say(
            f"Written to {source.settings_file}" + ("" if result.origin else ", but with no scale."),
            error=as_json,
        )
    if write and not result.origin:
        asking = "" if sys.stdin.isatty() else " On a terminal, this command also asks you about it."
        raise LoadError(
            f"The scale is still unknown. Give the training code with --code, or labelled PHOTOS.{asking}"
        )


def _ask(question: str) -> bool | None:
    choices = click.Choice(["y", "n", "?", "yes", "no"], case_sensitive=False)
    answer = click.prompt(
        f"\n{printable(question)}\n[y, n, or ? if you don't know]", type=choices, show_choices=False
    )
    return {"y": True, "n": False}.get(answer[0])


def _progress(candidates: list[Any]) -> Iterator[Any]:
    with click.progressbar(
        candidates, label="Trying recipes", file=sys.stderr, hidden=not sys.stderr.isatty()
    ) as bar:
        yield from bar


def _image_settings(result: "Calibration", source: "Source") -> dict[str, Any]:
    from deployments.prepare.scaling.options import applied

    if not result.origin:
        return result.resizing
    image, recipe = source.settings.image, applied(result.left[0], result.recipe)
    # A preset's or the tag's values would still apply, unless they are set here.
    overrides = image.preset or source.inherits_settings
    values: dict[str, Any] = {"mean": [0], "std": [1]} if overrides else {}
    # RGB is left unsaid where it is only the convention.
    is_in_code = any(each.topic == "color" for each in result.findings)
    if overrides or image.color or is_in_code or recipe.color == "bgr":
        values |= {"color": recipe.color}
    values |= {"invert": True} if recipe.invert else {}
    return {"scale": recipe.scale} | values | result.left[0] | result.resizing


def _write(path: Path, settings: dict[str, dict[str, Any]], replaced: tuple[str, ...]) -> None:
    from serve_app.offline.editing import edited, replace_file

    data = path.read_bytes() if path.exists() else b""
    for section, values in settings.items():
        data = edited(data, path.name, section, values, replaced * (section == "image")) if values else data
    replace_file(path, data)
