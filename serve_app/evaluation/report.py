"""An evaluation as one page of HTML, which loads nothing."""

import base64
import io
import math
from collections import Counter
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Recipe
from deployments.images.decode import decode
from serve_app.evaluation import wording
from serve_app.evaluation.run import Evaluation

_MATRIX_CLASSES = 20
_MOST_PAIRS = 15
_THUMBNAIL = 256


def render(tag: str, evaluation: Evaluation) -> str:
    @cache
    def thumbnail(photo: str) -> str:
        try:
            if isinstance(data := evaluation.photos.read(photo), TagserveError):
                raise data
            image = decode(
                data, Recipe(input="", size=(_THUMBNAIL, _THUMBNAIL), fast_decode=True), math.inf
            ).image
        except TagserveError:  # it has changed since it was answered
            return ""
        image.thumbnail((_THUMBNAIL, _THUMBNAIL))
        image.convert("RGB").save(buffer := io.BytesIO(), "JPEG", quality=80)
        return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"

    confusion = evaluation.scores[0].confusion if evaluation.scores else Counter()
    mistakes = Counter({pair: count for pair, count in confusion.items() if pair[0] != pair[1]})
    template: jinja2.Template = jinja2.Template(
        (files(__package__) / "report.html").read_text("utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return template.render(
        tag=tag,
        evaluation=evaluation,
        figures=evaluation.figures(),
        matrix=_matrix(confusion, mistakes) if confusion else None,
        pairs=mistakes.most_common(_MOST_PAIRS),
        thumbnail=thumbnail,
        wording=wording,
    )


def _matrix(confusion: Counter[tuple[str, str]], mistakes: Counter[tuple[str, str]]) -> dict[str, Any]:
    """Builds the confusion matrix. Of many classes, all but the most confused share one column."""
    every = sorted({label for pair in confusion for label in pair})
    by_mistakes = [label for pair, _ in mistakes.most_common() for label in pair]
    shown = (
        every if len(every) <= _MATRIX_CLASSES else list(dict.fromkeys(by_mistakes + every))[:_MATRIX_CLASSES]
    )
    totals = Counter[str]()
    for (truth, _), count in confusion.items():
        totals[truth] += count
    rows = [(truth, [confusion[truth, said] for said in shown], totals[truth]) for truth in shown]
    is_short = max(map(len, shown)) <= 4  # enough to head a column; numbers beside digits would confuse
    return {"rows": rows, "classes": len(every), "is_short": is_short, "is_partial": len(shown) < len(every)}
