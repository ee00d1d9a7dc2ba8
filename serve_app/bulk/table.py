"""Answers as lines for a person to read."""

import json

from deployments.contract.errors import TagserveError
from serve_app.bulk.formats import PredictionOrError
from serve_app.client.results import Box

_ANSWER_WIDTH = 40
_MOST_CHARACTERS = 200

HEADER = f"{'ANSWER':{_ANSWER_WIDTH}}  FILE"


def table_line(file: str, answer: PredictionOrError, kind: str) -> str:
    """Formats one answer. The file comes last, since no line can wait for the longest name to be known."""
    if isinstance(answer, TagserveError):
        text = f"({answer.code})"
    elif kind == "classes":
        text = ", ".join(f"{each.score:6.1%} {each.label}" for each in answer.classes) or "(no class)"
    elif kind == "text":
        text = answer.text or "(no text)"
    elif kind == "boxes":
        text = ", ".join(map(box_text, answer.boxes)) or "(no box)"
    elif kind in ("mask", "image"):
        text = f"(a PNG {kind}, which --output keeps)"
    else:
        text = json.dumps(answer.data, ensure_ascii=False)
        text = text[:_MOST_CHARACTERS] + "..." * (len(text) > _MOST_CHARACTERS)
    return f"{text:{_ANSWER_WIDTH}}  {file}".replace("\n", r"\n")


def box_text(box: Box, otherwise: str = "box") -> str:
    said = [
        box.label,
        *(each.label for each in box.classes[:1]),
        *(each.label for each in box.models.values()),
    ]
    return " ".join(filter(None, said)) or otherwise
