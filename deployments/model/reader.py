"""Turns a batch's outputs into each item's predictions."""

from contextlib import suppress
from statistics import mode

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Endpoint
from deployments.contract.request import DEFAULT_TOP_K, Best, Prediction
from deployments.contract.signature import Tensors
from deployments.contract.tensors import take_rows
from deployments.images.resize import Frame
from deployments.images.scale import to_input
from deployments.images.unfeed import image_rows, size_of
from deployments.model.feed import Feed
from deployments.model.outcomes import as_outcome, as_prediction
from deployments.outputs import (
    best_classes,
    classify_rows,
    has_no_numbers,
    leaders,
    read_row,
    row_of,
    unpadded,
    with_threshold,
)
from deployments.outputs.preview import preview
from deployments.snapshots.hooks import Hooks

Reading = tuple[list[Prediction], list[Best], list[Prediction]]
"""An item's `predictions`, `best` and `own_answers`."""


class Reader:
    def __init__(self, endpoints: dict[str, Endpoint], user: Hooks) -> None:
        self._endpoints, self._user = endpoints, user

    def read(self, batch: list[Feed], outputs: Tensors) -> list[Reading | TagserveError]:
        """Gives each feed as many rows as it brought. Those that ask alike are read together."""
        endpoint = self._endpoints[batch[0].item.signature]
        top_k = mode([feed.item.top_k for feed in batch if _is_plain(feed)] or [0])
        together = classify_rows(outputs, endpoint, top_k) if top_k else []
        readings: list[Reading | TagserveError] = []
        stop = 0
        for feed in batch:
            start, stop = stop, stop + feed.rows
            if together and feed.item.top_k == top_k and _is_plain(feed):
                own = together[start:stop]
                readings.append((own, leaders(own), own if feed.item.may_be_kept else []))
            else:
                readings.append(self._read_alone(feed, take_rows(outputs, start, stop) if stop else outputs))
        return readings

    def _read_alone(self, feed: Feed, outputs: Tensors) -> Reading | TagserveError:
        endpoint = self._endpoints[feed.item.signature]
        try:
            predictions = self._predictions(feed, outputs, endpoint)
            best = best_classes(predictions, outputs, endpoint, feed.rows)
            return predictions, best, _own_answers(feed, outputs, endpoint) if feed.item.may_be_kept else []
        except Exception as error:
            return as_outcome(error)

    def _predictions(self, feed: Feed, outputs: Tensors, endpoint: Endpoint) -> list[Prediction]:
        item = feed.item
        if isinstance(item.payload, dict) and (item.raw or not feed.rows):
            return [{"outputs": unpadded(outputs, endpoint.signature)}]
        rows = (row_of(outputs, endpoint.signature, index) for index in range(feed.rows or 1))
        predictions = [self._predict(row, endpoint, feed) for row in rows]
        if item.preview and (recipe := endpoint.recipe):
            fed = feed.inputs.get(recipe.input)
            if feed.pixels:
                fed = to_input(feed.inputs[recipe.input], recipe)
            predictions[0]["preview"] = preview(fed, recipe, feed.frame)
        return predictions

    def _predict(self, row: Tensors, endpoint: Endpoint, feed: Feed) -> Prediction:
        if feed.item.raw:
            return {"outputs": row}
        if endpoint.readout.kind == "hook" and self._user.postprocess:
            if has_no_numbers(row.values()):  # a few NaNs may be padding, which the hook judges
                raise TagserveError(
                    "model_error", "The model gives only NaN for this input. See it with raw=true."
                )
            return as_prediction(self._user.postprocess(row), "`postprocess`")
        return read_row(row, with_threshold(endpoint, feed.item.threshold), feed.item.top_k, feed.frame)


def _own_answers(feed: Feed, outputs: Tensors, endpoint: Endpoint) -> list[Prediction]:
    """Reads the rows as for a plain image, where the request's form or threshold would hide that answer."""
    item, recipe, frames = feed.item, endpoint.recipe, [feed.frame]
    if not recipe or endpoint.readout.kind not in ("classes", "text", "boxes"):
        return []
    with suppress(TagserveError, ValueError):  # the caller's own answer stands
        if isinstance(item.payload, dict):
            has_boxes, rows = endpoint.readout.kind == "boxes", image_rows(item.payload, recipe)
            frames = [Frame.whole(size_of(row, recipe)) if has_boxes else None for row in rows]
        elif not item.raw and item.threshold is None:
            return []
        return [
            read_row(row_of(outputs, endpoint.signature, at), endpoint, DEFAULT_TOP_K, frame)
            for at, frame in enumerate(frames)
        ]
    return []


def _is_plain(feed: Feed) -> bool:
    item = feed.item
    return bool(feed.rows) and item.threshold is None and not (item.raw or item.preview)
