"""`tagserve export`"""

import re
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click

from deployments.contract.errors import TagserveError, listing
from serve_app.cli.terminal import say, warn

_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def _since(ctx: click.Context, flag: click.Parameter, given: str | None) -> str:
    if given is None:
        return ""
    with suppress(ValueError, OverflowError):
        if age := re.fullmatch(r"(\d+)([mhdw])", given):
            return (datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: int(age[1])})).isoformat()
        time = datetime.fromisoformat(given)
        return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC).isoformat()
    raise click.BadParameter("Give an age such as 30m, 12h, 7d or 2w, or a date such as 2026-03-01.")


@click.command("export")
@click.argument("tag")
@click.option("--from", "source", required=True, metavar="CAPTURES", help="The tag's `capture.to`.")
@click.option("--to", "target", required=True, metavar="FOLDER", help="A new or empty folder.")
@click.option("--since", callback=_since, help="Only images kept or labelled since then, as in 7d.")
@click.option("--feedback/--no-feedback", default=True, help="Take callers' labels too.  [default: feedback]")
@click.option(
    "--gate-photos", metavar="FOLDER", help="Leave these out.  [default: where the server has them]"
)
@click.option("--no-gate", is_flag=True, help="The tag has no gate, so look for no photos to leave out.")
def command(
    tag: str, source: str, target: str, since: str, feedback: bool, gate_photos: str | None, no_gate: bool
) -> None:
    """Write the labelled captures of TAG as a training set. A detector's go out with its own boxes."""
    from serve_app.export.run import Export

    if "://" in target:
        raise click.UsageError("--to takes a folder on this machine. Copy it to the bucket afterwards.")
    outcome = Export(tag, source, Path(target).resolve(), since, feedback, gate_photos, not no_gate).run()
    for problem in outcome.unreadable:
        warn(problem)
    left_out = listing(f"{count:,} {cause}" for cause, count in outcome.left_out.most_common())
    if not outcome.exported:
        advice = " Label images on the console's Review page." if "not labelled" in outcome.left_out else ""
        raise TagserveError("not_found", f"There is nothing to export. Left out: {left_out}.{advice}")
    labels = Counter(each.label for each in outcome.exported if each.label is not None)
    say(f"Exported {len(outcome.exported):,} images to {target}. Left out: {left_out}.")
    if labels:
        say(f"By label: {listing(f'{label} ({count:,})' for label, count in labels.most_common())}")
    else:
        say("The boxes in coco.json are the model's own. Correct them in a labelling tool before you train.")
