"""`tagserve inspect`"""

import json
from typing import Any

import click

from deployments.contract.errors import LoadError
from serve_app.cli import flags
from serve_app.cli.terminal import say, table, warn


@click.command("inspect")
@click.argument("model")
@flags.scale
@flags.as_json
def command(model: str, as_json: bool) -> None:
    """Say what MODEL is and how it would be served, and run it on some photos and its examples.

    Needs no server. Exits with 1 if the model can't serve, answers no photo, or an example fails.
    """
    from deployments.contract.describe import describe_manifest
    from deployments.contract.question import with_questions
    from deployments.machine.devices import Device
    from serve_app import offline
    from serve_app.offline.folder import try_pipeline

    source = offline.find_source(model)
    about: dict[str, Any] = {"tag": source.tag, "version": source.version, "reason": None}
    try:
        with offline.prepared(source) as snapshot:
            about |= describe_manifest(
                with_questions(snapshot.manifest, source, for_callers=False), source.hints.findings
            )
            if source.settings.steps:
                about |= describe_manifest(try_pipeline(source))
            about["warnings"] += source.warnings
            if not source.settings.steps:
                offline.try_photos(snapshot, offline.start_on_cpu(snapshot, source))
            choice = snapshot.choice(Device.cpu())
        about |= {"engine": choice.engine, "engine_reason": choice.reason}
        about["warnings"] += filter(None, [choice.warning])
        about["examples_passed"] = 0 if about["question"] else len(source.settings.examples)
        about["reason"] = about["question"]
    except LoadError as error:
        about["reason"] = error.message
    if as_json:
        click.echo(json.dumps(about, indent=2))
    elif "format" in about:
        say(table(_rows(about)))
        for warning in (each for each in about["warnings"] if each != about["reason"]):
            warn(warning)
    if about["reason"]:
        raise LoadError(about["reason"])


def _rows(about: dict[str, Any]) -> list[tuple[str, str]]:
    from deployments.contract.findings import Finding
    from deployments.contract.signature import shape_text

    rows = [
        ("Model", f"{about['tag']}, version {about['version']}"),
        ("Format", about["format"]),
        ("Saved by", about["saved_by"] or "the file does not say"),
    ]
    rows += [(f"Step {number}", step) for number, step in enumerate(about.get("steps", ()), 1)]
    for name, signature in about["signatures"].items():
        rows.append(("Signature", name + (" (the default)" if name == about["signature"] else "")))
        for key, title in (("inputs", "input"), ("optional_inputs", "optional input"), ("outputs", "output")):
            rows += [
                (f"  {title}", f"{tensor}: {spec['dtype']} {shape_text(spec['shape'])}")
                for tensor, spec in signature[key].items()
            ]
        rows.append(("  batching", "yes" if signature["batched"] else f"no, {signature['why_unbatched']}"))
    if recipe := about["preprocessing"]:
        rows.append(("Preprocessing", "unknown" if about["question"] else f"known from {recipe['origin']}"))
        rows += [("", recipe["evidence"])] if recipe.get("evidence") else []
        shown = ("size", "resize", "filter", "color", "scale", "mean", "std", "layout", "invert")
        rows += (
            [("", ", ".join(f"{key}: {recipe[key]}" for key in shown if recipe[key] is not None))]
            if "size" in recipe
            else []
        )
        for each in map(Finding.model_validate, recipe.get("findings", ())):
            rows += (
                [(f"  {each.role} code", f"{each.topic}, from {each.place}: {each.expression}")]
                if each.settings
                else []
            )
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
