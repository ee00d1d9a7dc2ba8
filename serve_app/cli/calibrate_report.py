"""What `tagserve calibrate` prints."""

import textwrap
from dataclasses import asdict
from typing import Any

from deployments.contract.describe import describe_finding
from deployments.contract.question import in_words, line_for
from deployments.contract.source import Source
from serve_app.calibration.outcome import Calibration
from serve_app.calibration.ruling import standing
from serve_app.calibration.shortcuts import Shortcut
from serve_app.cli.terminal import say, table, warn
from serve_app.offline.editing import as_yaml

_UNSEEN = {"step": "a step that tagserve can't follow or repeat"}


def as_json(result: Calibration, shortcuts: list[Shortcut]) -> dict[str, Any]:

    return {
        "conclusive": bool(result.origin),
        "origin": result.origin,
        "evidence": result.evidence.strip(),
        "findings": list(map(describe_finding, result.findings)),
        "left": result.left,
        "photos": len(result.photos),
        "labelled": bool(result.scores),
        "candidates": [{"image": each.candidate, "accuracy": each.accuracy} for each in result.scores],
        "filters": [{"name": each.candidate["filter"], "accuracy": each.accuracy} for each in result.filters],
        "shortcuts": [asdict(each) for each in shortcuts],
        "notes": result.notes,
    }


def show_evidence(result: Calibration) -> None:

    for note in result.notes:
        warn(note)
    for each in result.findings:
        what = textwrap.shorten(in_words(each.settings), 100) or _UNSEEN.get(
            each.topic, f"{each.topic}: not shown"
        )
        say(f"{each.role.capitalize()} code: {what}")
        say("    " + ": ".join(filter(None, (each.place, each.expression))))
    if not result.findings:
        say("No code says how it was trained.")
    if result.scores:
        kept, scores = standing(result.scores), sorted(result.scores, key=lambda each: -each.accuracy)
        rows = [
            (in_words(each.candidate), f"{each.accuracy:.0%}", "" if each.candidate in kept else "ruled out")
            for each in scores
        ]
        say("\n" + table([("RECIPE", f"ACCURACY ON {len(scores[0].right)} PHOTOS", ""), *rows]))
    if result.filters:
        accuracies = ", ".join(f"{each.candidate['filter']} {each.accuracy:.0%}" for each in result.filters)
        say(f"\nAccuracy by resize filter: {accuracies}.")
    if result.evidence:
        say(f"\n{result.evidence.strip()}")


def show_outcome(result: Calibration, settings: dict[str, dict[str, Any]], source: Source) -> None:

    if result.origin:
        say(f"\nThe scale is known from {result.origin}.")
    else:
        say(f"\nThat settles nothing. Put the line that matches its training in {source.settings_file}:")
        say(
            "".join(f"  {line_for(each)}\n" for each in result.left)
            + "If none does, write a `preprocess` function."
        )
    if known := "".join(f"{section}:\n{as_yaml(values)}" for section, values in settings.items() if values):
        say(f"\nThese settings are known:\n\n{known}")


def show_shortcuts(shortcuts: list[Shortcut]) -> None:
    for each in shortcuts:
        if each.reason:
            say(f"`{each.setting}` would not be used: {each.reason}.")
        elif each.rechecked is not None:
            say(
                f"`{each.setting}` gives the same class for about {each.agreement:.1%} of such photos, "
                f"and rechecks {each.rechecked:.0%}. The engine then has {each.speedup:.2f}x the speed."
            )
        elif each.agreement is None:
            say(f"`{each.setting}` has no effect on this model on this CPU.")
        else:
            say(
                f"`{each.setting}` gives the same answer for {each.agreement:.1%} of these photos, "
                f"at {each.speedup:.2f}x the speed."
            )
