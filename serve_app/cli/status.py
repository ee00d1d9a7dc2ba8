"""`tagserve status`"""

import json
import time
from collections import Counter
from typing import TYPE_CHECKING, Any

import click

from deployments.contract.errors import LoadError, TagserveError, listing
from deployments.contract.states import ON_ITS_WAY, SERVING
from serve_app.cli import flags
from serve_app.cli.terminal import say, table

if TYPE_CHECKING:
    from serve_app.client import Client

POLL_SECONDS = 0.5
_UNSTORED = (
    "Some verdicts are only in this server's cache, so a new container would judge those versions again. "
    "To store them in the folder: tagserve deploy --verdicts-only --to MODELS --tag {}"
)

Described = dict[str, Any]


@click.command("status")
@click.argument("tag", required=False)
@click.option(
    "--wait", is_flag=True, help="Until the server has loaded or refused what is in its folder now."
)
@click.option(
    "--check", is_flag=True, help="Exit with 1 unless every version listed serves, with known preprocessing."
)
@click.option("--version", type=int, help="Wait for and check only this version of TAG.")
@flags.patience
@flags.server
@flags.as_json
def command(
    tag: str | None,
    wait: bool,
    check: bool,
    version: int | None,
    timeout: float,
    url: str,
    ca_file: str | None,
    as_json: bool,
) -> None:
    """Show a running server's tags, versions, states, replicas and reasons; or only those of TAG."""
    from serve_app.client import Client

    if version is not None and tag is None:
        raise click.UsageError("--version needs a TAG.")
    with Client(url, retries=0, ca_file=ca_file) as client:
        models = settled(client, tag, version, timeout) if wait else _described(client, tag)
    if as_json:
        click.echo(json.dumps({"models": models}, indent=2))
    else:
        say(status_table(models) if models else "The server has no models.")
    if check and not models:
        raise TagserveError("not_ready", "Nothing serves. Copy a model into the server's folder.")
    for model in models if check else ():
        check_serves(model, version)
        for each in (
            each for each in model["versions"] if each["question"] and version in (None, each["version"])
        ):
            raise TagserveError("unknown_preprocessing", each["question"])


def settled(client: "Client", tag: str | None, version: int | None, seconds: float) -> list[Described]:
    """Waits until the server has loaded or refused what is in its folder now, and describes the models."""
    from serve_app.client import calls

    deadline, said, fresh = time.monotonic() + seconds, set(), False
    while True:
        try:
            fresh = fresh or bool(client._run(calls.fresh_look(deadline - time.monotonic())))
            models = _described(client, tag)
            news = [
                f"{model['tag']} v{each['version']} is {each['state']}. {each['reason'] or ''}".strip()
                for model in models
                for each in model["versions"]
                if each["state"] in ON_ITS_WAY and _bears_on(version, each["version"], model)
            ]
        except TagserveError as error:
            if error.code not in ("unavailable", "not_ready", "deadline_exceeded"):
                raise
            news = [error.message]  # it may be starting
        if not news:
            return models
        for line in (line for line in news if line not in said):
            say(line, error=True)
        said.update(news)
        if time.monotonic() > deadline:
            raise TagserveError(
                "deadline_exceeded", f"{news[0]} After {seconds:g} s, --timeout has ended the wait."
            )
        time.sleep(POLL_SECONDS)


def _bears_on(wanted: int | None, version: int, model: Described) -> bool:
    """Whether `version` matters to `wanted`. An unlisted version may still load if a newer one fails."""
    is_listed = any(each["version"] == wanted for each in model["versions"])
    return wanted is None or version == wanted or (version > wanted and not is_listed)


def check_serves(model: Described, version: int | None, as_shadow: bool = False) -> None:
    """Raises unless that version serves, or with no version, unless all do."""
    tag, present = model["tag"], [each for each in model["versions"] if each["state"] != "draining"]
    chosen = [each for each in present if version in (None, each["version"])]
    for each in (
        each for each in chosen if each["state"] not in SERVING or (each["objection"] and not as_shadow)
    ):
        reason = each["reason"] or f"It is still {each['state']}."
        raise LoadError(f"{tag} v{each['version']} does not serve. {reason}")
    if not chosen:
        raise TagserveError(
            "unknown_version",
            f"The server does not load {tag} v{version}, but: {listing(each['version'] for each in present)}."
            " Either `versions.serve` leaves it out, as `latest` does once there is a newer one,"
            " or the server reads another folder.",
        )


def _described(client: "Client", tag: str | None) -> list[Described]:
    return list(client.models().values()) if tag is None else [client[tag].describe()]


def status_table(models: list[dict[str, Any]], reasons: bool = True) -> str:
    rows: list[tuple[object, ...]] = [
        ("TAG", "VERSION", "STATE", "TRAFFIC", "ENGINE", "REPLICAS", "PREPROCESSING")
    ]
    notes = []
    for model in models:
        for each in model["versions"]:
            role, percent = each["role"], model["traffic"].get(str(each["version"]))
            names = [name for name, version in model["labels"].items() if role and version == each["version"]]
            names += ["outdated"] if each["outdated"] else []
            title = f"{each['version']} ({', '.join(names)})" if names else str(each["version"])
            shares = {"main": f"{percent or 0:g}%", "canary": f"{percent or 0:g}% canary", "shadow": "shadow"}
            cpu = "cpu (fallback)" if each["fallback"] else "cpu"
            places = Counter(cpu if r["device"] == "cpu" else f"gpu {r['gpu']}" for r in each["replicas"])
            rows.append(
                (
                    model["tag"],
                    title,
                    each["state"],
                    shares.get(role, "-"),
                    each["engine"] or "-",
                    ", ".join(f"{count} on {place}" for place, count in sorted(places.items())) or "0",
                    "unknown" if each["question"] else (each["preprocessing"] or {}).get("origin", "-"),
                )
            )
            remarks = (
                each["reason"] or each["question"] or (each["evaluation"] or {}).get("summary"),
                each["fallback"],
                role == "shadow" and _shadowing(model["shadow"]),
                (each["live_accuracy"] or {}).get("summary"),
            )
            notes += [f"\n{model['tag']} v{title}: {text}" for text in remarks if text and reasons]
        if (problem := (model["capture"] or {}).get("problem")) and reasons:
            notes.append(f"\n{model['tag']}: {problem}")
        if model["unstored_verdicts"] and reasons:
            notes.append(f"\n{model['tag']}: {_UNSTORED.format(model['tag'])}")
    return "\n".join([table(rows), *notes])


def _shadowing(shadow: Described) -> str:
    if shadow["agreement"] is None:
        return "As the shadow, it has had no copies yet."
    counts = (
        "{agreed:,} agreed, {differed:,} differed, {failed:,} failed, and {dropped:,} were dropped".format(
            **shadow
        )
    )
    return f"As the shadow, it agrees on {shadow['agreement']:.1%} of images: {counts}."
