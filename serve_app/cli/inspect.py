"""`tagserve inspect`"""

import json
from typing import Any

import click

from deployments.contract.errors import LoadError
from serve_app.cli import flags
from serve_app.cli.terminal import say, table, warn


@click.command("inspect")
@click.argument("model")
@flags.as_json
def command(model: str, as_json: bool) -> None:
    """Say what MODEL is and how it would be served, and run it on some photos and its examples.

    Needs no server. Exits with 1 if the model can't serve, answers no photo, or an example fails.
    """
    from deployments.contract.describe import describe_manifest
    from serve_app import offline

    source = offline.find_source(model)
    about: dict[str, Any] = {"tag": source.tag, "version": source.version, "reason": None}
    try:
        with offline.prepared(source) as snapshot:
            about |= describe_manifest(snapshot.manifest)
            about["warnings"] += source.warnings
            started = offline.start_on_cpu(snapshot, source)
            offline.try_photos(snapshot, started)
        about |= {"engine": started.choice.engine, "engine_reason": started.choice.reason}
        about["examples_passed"] = len(source.settings.examples)
    except LoadError as error:
        about["reason"] = error.message
    if as_json:
        click.echo(json.dumps(about, indent=2))
    elif "format" in about:
        say(table(_rows(about)))
        for warning in about["warnings"]:
            warn(warning)
    if about["reason"]:
        raise LoadError(about["reason"])


def _rows(about: dict[str, Any]) -> list[tuple[str, str]]:
    from deployments.contract.signature import shape_text

    rows = [
        ("Model", f"{about['tag']}, version {about['version']}"),
        ("Format", about["format"]),
        ("Saved by", about["saved_by"] or "the file does not say"),
    ]
    for name, signature in about["signatures"].items():
        rows.append(("Signature", name + (" (the default)" if name == about["signature"] else "")))
        for key, title in (("inputs", "input"), ("optional_inputs", "optional input"), ("outputs", "output")):
            rows += [
                (f"  {title}", f"{tensor}: {spec['dtype']} {shape_text(spec['shape'])}")
                for tensor, spec in signature[key].items()
            ]
        rows.append(("  batching", "yes" if signature["batched"] else f"no, {signature['why_unbatched']}"))
    if recipe := about["preprocessing"]:
        rows.append(("Preprocessing", f"origin: {recipe['origin']}; confidence: {recipe['confidence']}"))
        rows += [("", recipe["evidence"])] if recipe.get("evidence") else []
        shown = ("size", "resize", "filter", "color", "scale", "mean", "std", "layout", "invert")
        rows += [("", ", ".join(f"{key}: {recipe[key]}" for key in shown))] if "size" in recipe else []
    output = about["output"]
    rows.append(
        ("Answers with", output["kind"] + (f", {output['labels']} labels" if output["labels"] else ""))
    )
    rows += [("Note", note) for note in about["notes"]]
    if "engine" in about:
        rows.append(("Engine", f"{about['engine']} on this CPU: {about['engine_reason']}"))
        rows.append(
            ("Examples", f"{about['examples_passed']} passed" if about["examples_passed"] else "none")
        )
    return rows
