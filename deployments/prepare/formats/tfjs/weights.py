"""Gives a Keras model the weights of a TF.js file, which lists them by name and in no fixed order."""

import re
from collections.abc import Iterator
from typing import Any

from deployments.contract.errors import LoadError, listing
from deployments.contract.signature import Tensors


def set_weights(model: Any, weights: Tensors, name: str) -> None:
    """Matches by elimination, since `conv_1/kernel` may belong to the layer `conv_1` or to `conv`."""
    by_last_part: dict[str, list[str]] = {}
    for key in weights:
        by_last_part.setdefault(key.rpartition("/")[2], []).append(key)
    waiting = {
        id(variable): (variable, around, own, _candidates(own, by_last_part.get(own[-1], [])))
        for variable, around, own in _variables(model, [])
    }
    taken: dict[str, list[str]] = {}
    while waiting:
        options = {
            at: _closest(found - taken.keys(), around) for at, (_, around, _, found) in waiting.items()
        }
        for at in [at for at, left in options.items() if len(left) == 1] or [next(iter(waiting))]:
            variable, _, own, _ = waiting.pop(at)
            # A layer that an inner model shares with the outer one is loaded twice, but stored once.
            left = options[at] - taken.keys() or {key for key, path in taken.items() if path == own}
            if len(left) != 1:
                found = f"could be any of {listing(sorted(left))}" if left else "is missing"
                advice = "Serve the Keras file that it was converted from."
                raise LoadError(f"In {name}, the weight {'/'.join(own)!r} {found}. {advice}")
            variable.assign(weights[min(left)])
            taken[min(left)] = own


def _variables(layer: Any, around: list[str]) -> Iterator[tuple[Any, list[str], list[str]]]:
    """Yields each variable, with the names of the models around its layer, and its path from that layer."""
    for part in (inner := getattr(layer, "layers", None)) or ():
        yield from _variables(part, [*around, layer.name])
    for variable in () if inner else layer.weights:
        path = getattr(variable, "path", variable.name).removesuffix(":0")
        own = re.search(rf"(?:^|/)({re.escape(layer.name)}/.*)", path)
        yield variable, around, own[1].split("/") if own else path.split("/")[-2:]


def _candidates(own: list[str], keys: list[str]) -> set[str]:
    """Returns the keys that end in this path. TensorFlow numbers a name that it has used before."""
    path = r"(?:_\d+)?/".join(map(re.escape, own))
    return set(filter(re.compile(rf"(?:.*/)?{path}").fullmatch, keys))


def _closest(keys: set[str], around: list[str]) -> set[str]:
    """Keeps the keys that name the models around the layer, as two inner models may share a layer's name."""
    for model in around:
        keys = {key for key in keys if model in key.split("/")[:-2]} or keys
    return keys
