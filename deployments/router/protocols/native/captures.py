"""The routes for kept images: callers' feedback, and those behind the review page."""

from typing import Annotated, Any, TypeVar
from urllib.parse import unquote

from pydantic import Field, ValidationError
from starlette.requests import Request as HttpRequest

from deployments.captures.records import checked_label
from deployments.captures.views import Filters
from deployments.contract.errors import TagserveError, listing, suggestion
from deployments.contract.manifest import Endpoint
from deployments.contract.settings import Section
from deployments.contract.table import ModelEntry
from deployments.dispatch.admission import QueueBytes, Receipt
from deployments.dispatch.offload import offload_if_large
from deployments.dispatch.resolve import find_model
from deployments.evaluation.truth import Classes
from deployments.monitoring import trace
from deployments.router.core import Core
from deployments.router.http.exchange import key_of, read_body, read_small_body
from deployments.router.protocols.native.bodies import parse_body

Form = TypeVar("Form", bound=Section)

_WAITING_FEEDBACK_BYTES = 64 * 2**20


class _Feedback(Section):
    label: str
    new_class: bool = False


class _Given(Section):
    label: str | None
    seen: str | None = None
    """The time of the label that the person saw."""


class _Labels(Section):
    labels: Annotated[dict[str, _Given], Field(max_length=1000)]


class _Undo(Section):
    change: str


class _Picture(Section):
    side: Annotated[int, Field(ge=16, le=4096)] = 320


class _Deletion(Section):
    request_id: Annotated[str, Field(min_length=1)]


class CapturesApi:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._feedback_bytes = QueueBytes(core.dispatcher.limits, _WAITING_FEEDBACK_BYTES)

    async def feedback(self, http: HttpRequest, tag: str) -> dict[str, Any]:
        core, entry = self._core, self._entry(tag)
        with Receipt(self._feedback_bytes, tag) as receipt:
            data, content_type = await read_body(http, receipt), http.headers.get("content-type", "")
            body = await offload_if_large(len(data), parse_body, data, content_type, core.dispatcher.limits)
            given = _parsed(_Feedback, body.options | dict(http.query_params))
            if len(body.images) != 1:
                raise TagserveError(
                    "bad_request", "Feedback takes one image. Send each in a request of its own."
                )
            if isinstance(image := body.images[0], TagserveError):
                raise image
            label, max_pixels = _known_label(tag, entry, given), core.options.max_megapixels * 1e6
            id = await core.supervisor.captures(tag, "feedback", image, label, trace.current().id, max_pixels)
        return {"model": tag, "id": id, "label": label}

    async def review(self, http: HttpRequest, path: str) -> Any:
        """Answers a request for `/captures`, given the rest of its path."""
        self._check_may_review(http)
        ask, query = self._core.supervisor.captures, dict(http.query_params)
        ids = query.pop("ids", "").split(",")
        match http.method, *map(unquote, path.split("/")[1:]):
            case ("DELETE",):
                return {"deleted": await self._delete_request(_parsed(_Deletion, query).request_id)}
            case "DELETE", tag if self._entry(tag) and any(ids):
                return {"deleted": {tag: await ask(tag, "delete", ids, None)}}
            case "GET", tag if self._entry(tag) and any(ids):
                return {"images": await ask(tag, "current", ids, _parsed(Filters, query))}
            case "GET", tag:
                return _with_classes(await ask(tag, "page", _parsed(Filters, query)), self._entry(tag))
            case "GET", tag, id if self._entry(tag):
                return await ask(tag, "picture", id, _parsed(_Picture, query).side)
            case "POST", tag, "labels" if self._entry(tag):
                given = _parsed(_Labels, await read_small_body(http)).labels
                labels = {
                    id: (each.seen, each.label and checked_label(each.label)) for id, each in given.items()
                }
                return await ask(tag, "label", labels)
            case "POST", tag, "undo" if self._entry(tag):
                return {"ids": await ask(tag, "undo", _parsed(_Undo, await read_small_body(http)).change)}
        raise TagserveError(
            "not_found", f"There is no {http.method} /captures{path[:200]}. See /docs for the routes."
        )

    async def _delete_request(self, request_id: str) -> dict[str, int]:
        deleted, problems = {}, []
        for tag in list(self._core.dispatcher.capturer.settings):
            try:
                deleted[tag] = await self._core.supervisor.captures(tag, "delete", [], request_id)
            except TagserveError as error:
                problems.append(error.message)
        if problems:
            done = f"Under the other tags, {sum(deleted.values())} images were deleted."
            raise TagserveError("unavailable", " ".join([*problems, done]))
        if not any(deleted.values()):
            raise TagserveError("not_found", f"No kept image came in the request {request_id[:200]!r}.")
        return deleted

    def _entry(self, tag: str) -> ModelEntry:
        if not (entry := find_model(self._core.dispatcher.table, tag)).capture:
            message = f"{tag} keeps no images. Add `capture: {{to: /data/captures}}` to its settings"
            raise TagserveError("bad_request", f"{message}, with a folder outside the models folder.")
        return entry

    def _check_may_review(self, http: HttpRequest) -> None:
        """These are other callers' pictures, so they need the admin key unless nobody else can call."""
        access = self._core.access
        is_proxied = any(
            name in http.headers for name in ("forwarded", "x-forwarded-for", "x-real-ip", "via")
        )
        if access.admin_keys:
            access.check_admin(key_of(http))
        elif not access.is_local_only or self._core.options.cors_origin or is_proxied:
            message = "Others can call this server, so only an admin key may see its kept images."
            raise TagserveError(
                "forbidden", f"{message} Start it with $TAGSERVE_ADMIN_KEY or --admin-key-file."
            )


def _parsed(form: type[Form], given: dict[str, Any] | bytes) -> Form:
    try:
        return form.model_validate_json(given) if isinstance(given, bytes) else form.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
    name = ".".join(map(str, problem["loc"]))[:100] or "The body"
    raise TagserveError(
        "bad_request", f"{name}: {problem['msg']}. This call takes: {listing(form.model_fields)}."
    )


def _classes(endpoint: Endpoint) -> Classes:
    readout = endpoint.readout
    if readout.kind != "classes":
        return Classes({}, 0)
    return Classes(readout.labels, max(2, endpoint.signature.outputs[readout.tensor].row_elements))


def _names(entry: ModelEntry) -> list[str]:
    every = map(_classes, entry.endpoints)
    return list(dict.fromkeys(each.label(at) for each in every for at in range(each.count)))


def _with_classes(page: dict[str, Any], entry: ModelEntry) -> dict[str, Any]:
    kind, labels = next((each.readout.kind for each in entry.endpoints), None), page.pop("labels")
    return page | {
        "kind": kind,
        "classes": [] if kind == "text" else list(dict.fromkeys(_names(entry) + labels)),
    }


def _known_label(tag: str, entry: ModelEntry, given: _Feedback) -> str:
    """Returns the label as the model spells it."""
    label, endpoints = checked_label(given.label), entry.endpoints
    if not endpoints:
        raise TagserveError(
            "not_ready", f"{tag} is not loaded, so its classes are unknown. Try again shortly."
        )
    if (kind := endpoints[0].readout.kind) == "text":
        return label
    if kind in ("boxes", "mask", "image"):
        raise TagserveError(
            "bad_request", f"Feedback gives a class or a text, but {tag} answers with `{kind}`."
        )
    if not label:
        raise TagserveError("bad_request", "The label is empty. Name the image's class, as in `?label=cat`.")
    for classes in map(_classes, endpoints):
        if (index := classes.find(label)) is not None and not (given.new_class and label.isdecimal()):
            return checked_label(classes.label(index))
    if given.new_class:
        return label
    names = _names(entry)
    advice = suggestion(label, names) or f" It has: {listing(names)}."
    raise TagserveError(
        "bad_request", f"{tag} has no class {label!r}.{advice} For a new class, add new_class=true."
    )
