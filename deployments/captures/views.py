"""Captures as the review page lists them."""

import heapq
from dataclasses import asdict
from typing import Any, Literal

from deployments.captures.records import Capture, Reason, Sighting
from deployments.contract.settings import Section

PAGE = 60

State = Literal["unreviewed", "labelled", "discarded"]


class Filters(Section):
    state: State | None = None
    reason: Literal[Reason, "feedback"] | None = None
    label: str | None = None
    """The image's label, or the model's answer if it has none."""
    version: int | None = None
    day: str = ""
    request_id: str | None = None
    before: str | None = None
    """The `next` of the page before."""


def page_of(captures: list[Capture], filters: Filters) -> dict[str, Any]:
    """Returns the newest captures that match, with what the filters can choose from."""
    found = {each.time + each.id: each for each in captures if _matches(each, filters)}
    places = heapq.nlargest(PAGE + 1, (at for at in found if not filters.before or at < filters.before))
    answers = [
        answer for each in captures for one in each.sightings for answer in (one.served, one.shadow) if answer
    ]
    given = (each.label for each in captures if each.label and each.label.label and each.label.by == "review")
    return {
        "images": [view_of(found[at], filters) for at in places[:PAGE]],
        "total": len(found),
        "next": places[PAGE - 1] if len(places) > PAGE else None,
        "versions": sorted({each.version for each in answers}),
        # Oldest first, so that a new class moves no other's key.
        "labels": list(dict.fromkeys(each.label for each in sorted(given, key=lambda each: each.time))),
    }


def view_of(capture: Capture, filters: Filters) -> dict[str, Any]:
    fitting = _fitting(capture, filters) or capture.sightings
    # One request leaves two sightings if the shadow disagrees, and that one has both answers.
    shown = next((each for each in fitting if each.shadow), next(iter(fitting), None))
    return {
        "id": capture.id,
        "time": capture.time,
        "state": _state(capture),
        "reasons": sorted(capture.reasons),
        "sighting": shown and asdict(shown),
        "label": capture.label and asdict(capture.label),
    }


def came_in(capture: Capture, request_id: str) -> bool:
    return any(each.request_id == request_id for each in capture.files.values() if each)


def _matches(capture: Capture, filters: Filters) -> bool:
    if filters.state and _state(capture) != filters.state:
        return False
    if filters.request_id and not came_in(capture, filters.request_id):
        return False
    if filters.reason == "feedback" and "feedback" not in capture.reasons:
        return False
    if sightings := _fitting(capture, filters):
        answer = sightings[0].served.label
    elif (
        filters.version is None
        and filters.reason in (None, "feedback")
        and capture.time.startswith(filters.day)
    ):
        answer = None
    else:
        return False
    return filters.label is None or filters.label == ((capture.label and capture.label.label) or answer)


def _fitting(capture: Capture, filters: Filters) -> list[Sighting]:
    return [
        each
        for each in capture.sightings
        if each.time.startswith(filters.day)
        and filters.reason in (None, "feedback", *each.reasons)
        and filters.version in (None, each.served.version, each.shadow and each.shadow.version)
    ]


def _state(capture: Capture) -> State:
    if not capture.label or capture.label.by == "caller":
        return "unreviewed"
    return "discarded" if capture.is_discarded else "labelled"
