"""The OpenAPI description, and a page made from it that loads nothing from the network."""

import json
from functools import cache
from html import escape
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import yaml


@cache
def specification() -> dict[str, Any]:
    loaded: dict[str, Any] = yaml.safe_load((files(__package__ or "") / "openapi.yaml").read_text("utf-8"))
    loaded["info"]["version"] = version("tagserve")
    return loaded


def _table(title: str, rows: dict[str, dict[str, Any]]) -> str:
    cells = "".join(
        f"<tr><td><code>{escape(name)}</code><td>{escape(each.get('description', ''))}"
        for name, each in rows.items()
    )
    return f"<h3>{title}</h3><table>{cells}</table>" if rows else ""


def _operation(method: str, path: str, operation: dict[str, Any]) -> str:
    bodies = operation.get("requestBody", {}).get("content", {})
    example = operation["responses"]["200"].get("content", {}).get("application/json", {}).get("example")
    return (
        f"<section class=card><h2><code>{method.upper()} {escape(path)}</code></h2>"
        f"<p>{escape(operation['summary'])}"
        + _table("Parameters", {each["name"]: each for each in operation.get("parameters", [])})
        + _table("Body", {name: each["schema"] for name, each in bodies.items()})
        + _table("Replies", operation["responses"])
        + (f"<pre>{escape(json.dumps(example, indent=2))}</pre>" if example else "")
        + "</section>"
    )


@cache
def page() -> str:
    spec = specification()
    operations = "".join(
        _operation(method, path, operation)
        for path, methods in spec["paths"].items()
        for method, operation in methods.items()
    )
    return (
        "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content=width=device-width>"
        "<title>tagserve API</title><link rel=icon href=data:,><link rel=stylesheet href=console/style.css>"
        "<header><h1>tagserve API</h1><a href=.>Console</a></header>"
        f"<p>{escape(spec['info']['description'])} <a href=openapi.json>OpenAPI</a>{operations}"
    )
