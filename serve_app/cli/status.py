"""`tagserve status`"""

import json
from collections import Counter
from typing import Any

import click

from serve_app.cli import flags
from serve_app.cli.terminal import say, table


@click.command("status")
@flags.server
@flags.as_json
def command(url: str, ca_file: str | None, as_json: bool) -> None:
    """Show a running server's tags, versions, states, replicas and reasons."""
    from serve_app.client import Client

    with Client(url, retries=0, ca_file=ca_file) as client:
        models = list(client.models().values())
    if as_json:
        click.echo(json.dumps({"models": models}, indent=2))
    else:
        say(status_table(models) if models else "The server has no models.")


def status_table(models: list[dict[str, Any]], reasons: bool = True) -> str:
    rows: list[tuple[object, ...]] = [
        ("TAG", "VERSION", "STATE", "TRAFFIC", "ENGINE", "REPLICAS", "PREPROCESSING")
    ]
    notes = []
    for model in models:
        for each in model["versions"]:
            answers = each["state"] in ("ready", "idle")
            names = [
                name for name, version in model["labels"].items() if version == each["version"] and answers
            ]
            percent = model["traffic"].get(str(each["version"])) if answers else None
            places = Counter("cpu" if r["device"] == "cpu" else f"gpu {r['gpu']}" for r in each["replicas"])
            rows.append(
                (
                    model["tag"],
                    f"{each['version']} ({', '.join(names)})" if names else each["version"],
                    each["state"],
                    f"{percent:g}%" if percent else "-",
                    each["engine"] or "-",
                    ", ".join(f"{count} on {place}" for place, count in sorted(places.items())) or "0",
                    (each["preprocessing"] or {}).get("origin", "-"),
                )
            )
            if each["reason"] and reasons:
                notes.append(f"\n{model['tag']} v{each['version']}: {each['reason']}")
    return "\n".join([table(rows), *notes])
