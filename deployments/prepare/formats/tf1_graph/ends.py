"""Finds the outputs of a graph that does not declare them."""

import re
from typing import Any

from deployments.contract.errors import LoadError, listing
from deployments.prepare.formats.graph.view import (
    CTC_DECODERS,
    PLACEHOLDERS,
    SHAPE_OPS,
    GraphView,
    node_name,
)

_NO_VALUE = re.compile(r"NoOp|Assert|.*Summary.*|(Resource)?(Apply|Assign|Scatter[A-Z][a-z]+$).*|Save.*")
_GRADIENT = re.compile(r"(^|/)(gradients(_\d+)?|gradient_tape)/")
_PLUMBING = ("Switch", "RefSwitch", "Exit", "Merge", "Enter", "NextIteration", "TensorArrayWriteV3")
_LAYER_ENDS = re.compile(r"Softmax|Sigmoid|Tanh|ArgMax|BiasAdd|MatMul|Conv2D|Add(V2)?")
_MOST_OUTPUTS = 8


def find_outputs(view: GraphView, inputs: list[str], frozen: bool) -> list[str]:
    """Finds a graph's outputs, or raises. `inputs` are the nodes that the settings name, if any."""
    sources = inputs or [name for name, node in view.nodes.items() if node.op in PLACEHOLDERS]
    if not sources:
        feeders = [name for name, node in view.nodes.items() if re.match("Iterator|Queue|Decode", node.op)]
        raise LoadError(
            "The graph has no placeholder to feed. Name the tensor where an image enters under "
            f"`graph.inputs`; these read its data now: {listing(feeders, 8)}."
        )
    trains = any(_GRADIENT.search(name) for name in view.nodes)
    if frozen and not trains:
        # Freezing keeps only what the outputs need, so whatever nothing reads was asked for.
        ends = _ends(view, _computed_from(view, sources))
        if 0 < len(ends) <= _MOST_OUTPUTS:
            return ends
    else:
        ends = _predictions(view, inputs or [max(sources, key=lambda name: _reach(view, name))])
        if len(ends) == 1:
            return ends
    ends = ends or _last_layers(view, sources)
    raise LoadError(
        "The graph's outputs can't be told from its other nodes. Name them under `graph.outputs`. "
        f"Candidates: {listing(ends, 12)}. Placeholders: {listing(sources, 12)}."
    )


def _last_layers(view: GraphView, sources: list[str]) -> list[str]:
    """Lists the nodes that end a layer, deepest first."""
    computed = _computed_from(view, sources)
    layers = [
        name for name in reversed(view.nodes) if name in computed and _LAYER_ENDS.fullmatch(computed[name].op)
    ]
    return layers or list(reversed(computed))


def _reach(view: GraphView, name: str) -> tuple[bool, int]:
    """Ranks a placeholder as the image: by its type, and then by how much is computed from it."""
    numbers = view.nodes[name].attr["dtype"].type in (1, 2, 4, 7, 19)  # floats, uint8, string
    return numbers, len(_computed_from(view, [name]))


def _computed_from(view: GraphView, sources: list[str]) -> dict[str, Any]:
    return {
        name: node
        for name, node in view.downstream(sources, skip=SHAPE_OPS).items()
        if not _GRADIENT.search(name) and not _NO_VALUE.fullmatch(node.op)
    }


def _ends(view: GraphView, nodes: dict[str, Any]) -> list[str]:
    run_for_effect = {name[1:] for node in view.nodes.values() for name in node.input if name[0] == "^"}
    return [
        name
        for name, node in nodes.items()
        if node.op not in (*_PLUMBING, *PLACEHOLDERS)
        and not (name in run_for_effect and not view.consumers[name])
        and not any(reader.name in nodes for reader in view.consumers[name])
        and not any(_is_update(reader) for reader in view.consumers[name])
    ]


def _is_update(node: Any) -> bool:
    return "Assign" in node.op


def _predictions(view: GraphView, images: list[str]) -> list[str]:
    """Finds a training graph's outputs: the last nodes computed from the image without the labels."""
    computed = _computed_from(view, images)
    if decoders := [name for name, node in computed.items() if node.op in CTC_DECODERS]:
        return decoders
    others = [
        name
        for name, node in view.nodes.items()
        if node.op in PLACEHOLDERS and name not in images and not _is_length(node)
    ]
    needs_labels = view.downstream(others)
    unlabelled = {name: node for name, node in computed.items() if name not in needs_labels}
    # An ArgMax gives way to its input, since the scores also tell which is best.
    ends = [
        node_name(unlabelled[name].input[0]) if unlabelled[name].op == "ArgMax" else name
        for name in _ends(view, unlabelled)
        if not _feeds_only_loss(view, name)
    ]
    scores = [name for name, node in unlabelled.items() if node.op == "Softmax"]
    if len(scores) == 1:
        return scores
    return list(dict.fromkeys(ends)) or _ends(view, unlabelled)


def _is_length(node: Any) -> bool:
    return bool(re.search(r"len", node.name.rsplit("/")[-1], re.IGNORECASE))


def _feeds_only_loss(view: GraphView, name: str) -> bool:
    """Whether a node is a loss's own reshaping of the logits, which is no output."""
    readers = [node for node in view.consumers[name] if not _GRADIENT.search(node.name)]
    return view.nodes[name].op == "Reshape" and any("CrossEntropy" in node.op for node in readers)
