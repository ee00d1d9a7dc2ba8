"""Cuts a request into items, and puts their answers together again in order."""

import math
from functools import partial
from itertools import chain, islice

import numpy as np

from deployments.contract.errors import TagserveError, listing
from deployments.contract.manifest import Endpoint, Manifest, Readout
from deployments.contract.request import (
    MOST_BEST,
    Answered,
    Item,
    ItemResult,
    Outcome,
    Prediction,
    PredictionOrError,
    Request,
)
from deployments.contract.table import Route
from deployments.contract.tensors import (
    check_tensors,
    count_bytes,
    count_rows,
    join_rows,
    take_rows,
)
from deployments.dispatch.extra_inputs import extra_inputs_by_image, threshold_of
from deployments.images.unfeed import image_rows

# A table of small rows would make far more items than it is worth tracking.
_MOST_TENSOR_ITEMS = 256


def find_signature(manifest: Manifest, request: Request) -> tuple[str, Endpoint]:
    name = request.signature or manifest.default_signature
    if name not in manifest.endpoints:
        message = f"{request.tag} has no signature {name[:200]!r}. It has: {listing(manifest.endpoints)}."
        raise TagserveError("unknown_signature", message)
    return name, manifest.endpoints[name]


def work_to_split(request: Request) -> int:
    """Estimates it in bytes. Tensors may have to be cast, and strings are checked one by one."""
    if request.tensors is None:
        return 64 * len(request.images)
    return sum(each.size * (64 if each.dtype.kind in "OSU" else 1) for each in request.tensors.values())


def _answer_alike(one: Readout, other: Readout) -> bool:
    """A label judges only the default signature's kind of answer, so another's must not be kept."""
    return (one.kind, one.labels) == (other.kind, other.labels)


def split(request: Request, name: str, endpoint: Endpoint, route: Route) -> list[Item]:
    signature = endpoint.signature
    extra_inputs, threshold = extra_inputs_by_image(request, endpoint), threshold_of(request, endpoint)
    kept = request.may_be_kept and _answer_alike(endpoint.readout, route.manifest.default.readout)
    item = partial(Item, name, top_k=request.top_k, raw=request.raw, threshold=threshold, may_be_kept=kept)
    if request.tensors is None:
        if endpoint.recipe is None:
            takes = listing(f"{key!r} ({spec})" for key, spec in signature.required.items())
            raise TagserveError(
                "bad_request",
                f"{request.tag} takes no images, but these tensors: {takes}. Send those; or describe "
                "its image under `image`, and its other inputs under `graph.constants`, in its settings.",
            )
        if endpoint.question:
            raise TagserveError("unknown_preprocessing", endpoint.question)
        return [
            item(image, rows=1, size=_size(image), preview=request.preview, extra_inputs=own)
            for image, own in zip(request.images, extra_inputs, strict=True)
            if not isinstance(image, TagserveError)
        ]
    if route.manifest.steps:
        raise TagserveError(
            "bad_request", f"{request.tag} is a pipeline, which takes no tensors. Send images."
        )
    tensors = check_tensors(request.tensors, signature)
    rows = count_rows(tensors, signature)
    if rows is None:
        return [item(tensors, rows=1, size=count_bytes(tensors))]
    step = min(route.max_batch, math.ceil(rows / max(1, len(route.replicas))))
    step = max(step, math.ceil(rows / _MOST_TENSOR_ITEMS))
    parts = [take_rows(tensors, start, start + step) for start in range(0, rows, step)]
    return [
        item(part, rows=min(step, rows - at * step), size=count_bytes(part)) for at, part in enumerate(parts)
    ]


def assemble(request: Request, endpoint: Endpoint, outcomes: list[Outcome]) -> list[PredictionOrError]:
    """Lists the predictions, with a bad image's error in its place. Tensors succeed or fail as one."""
    if request.tensors is None:
        answered = iter([each.predictions[0] if isinstance(each, ItemResult) else each for each in outcomes])
        return [image if isinstance(image, TagserveError) else next(answered) for image in request.images]
    predictions: list[Prediction] = []
    for outcome in outcomes:
        if isinstance(outcome, TagserveError):
            raise outcome
        predictions += outcome.predictions
    if request.raw:
        parts = [prediction["outputs"] for prediction in predictions]
        return [{"outputs": join_rows(parts, endpoint.signature.outputs)}]
    return list(predictions)


def answered_images(endpoint: Endpoint, items: list[Item], outcomes: list[Outcome]) -> list[Answered]:
    """Pairs each image with its prediction. Tensors count only where each row is an image that was read."""
    answered = []
    for item, outcome in zip(items, outcomes, strict=True):
        if not item.may_be_kept:
            continue
        if not isinstance(item.payload, dict):
            own = (
                (outcome.own_answers or outcome.predictions)[0]
                if isinstance(outcome, ItemResult)
                else outcome
            )
            answered.append(Answered(item.payload, False, own))
        elif isinstance(outcome, ItemResult) and outcome.own_answers:
            rows = image_rows(item.payload, endpoint.recipe)
            answered += [
                Answered(row, True, own) for row, own in zip(rows, outcome.own_answers, strict=False)
            ]
    return answered


def summed(items: list[Item], outcomes: list[Outcome]) -> tuple[int, ItemResult]:
    """Returns the rows that were answered, and their figures: the longest times and the summed counts."""
    if len(outcomes) == 1 and isinstance(outcomes[0], ItemResult):
        return items[0].rows, outcomes[0]
    answers = [outcome for outcome in outcomes if isinstance(outcome, ItemResult)]
    rows = sum(item.rows for item, each in zip(items, outcomes, strict=True) if isinstance(each, ItemResult))
    return rows, ItemResult(
        predictions=[],
        decode_seconds=max((answer.decode_seconds for answer in answers), default=0),
        engine_seconds=max((answer.engine_seconds for answer in answers), default=0),
        batch_rows=max((answer.batch_rows for answer in answers), default=0),
        best=list(islice(chain.from_iterable(answer.best for answer in answers), MOST_BEST)),
        rechecked=sum(answer.rechecked for answer in answers),
        out_of_memory=sum(answer.out_of_memory for answer in answers),
        versions={tag: each for answer in answers for tag, each in (answer.versions or {}).items()},
        steps=max(answers, key=lambda answer: answer.engine_seconds).steps if answers else (),
    )


def _size(image: bytes | np.ndarray) -> int:
    return image.nbytes if isinstance(image, np.ndarray) else len(image)
