"""Walks a TensorFlow GraphDef."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
CTC_DECODERS = ("CTCGreedyDecoder", "CTCBeamSearchDecoder")
SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank")
VARIABLES = ("Variable", "VariableV2", "VarHandleOp")


def node_name(tensor: str) -> str:
    return tensor.lstrip("^").split(":")[0]


def tensor_name(name: str) -> str:
    return name if ":" in name else f"{name}:0"


def data_inputs(node: Any) -> list[str]:
    return [name for name in node.input if not name.startswith("^")]


class GraphView:
    def __init__(self, graph_def: Any) -> None:
        self.graph_def = graph_def
        self.nodes: dict[str, Any] = {node.name: node for node in graph_def.node}
        self.consumers: dict[str, list[Any]] = defaultdict(list)
        for node in graph_def.node:
            for name in data_inputs(node):
                self.consumers[node_name(name)].append(node)

    def producer(self, tensor: str, through: Collection[str] = ("Identity",)) -> Any:
        """Returns the node behind a tensor, looking through ops that only pass it on."""
        node = self.nodes[node_name(tensor)]
        while node.op in through:
            node = self.nodes[node_name(node.input[0])]
        return node

    def upstream(self, tensors: Iterable[str], stop: Collection[str] = ()) -> list[Any]:
        """Returns the nodes that run for these tensors, in the graph's order, not looking past `stop`."""
        seen: set[str] = set()
        waiting = [node_name(tensor) for tensor in tensors]
        while waiting:
            name = waiting.pop()
            if name not in seen and name in self.nodes:
                seen.add(name)
                if name not in stop:
                    waiting += map(node_name, self.nodes[name].input)
        return [node for name, node in self.nodes.items() if name in seen]

    def downstream(self, names: Iterable[str], skip: Collection[str] = ()) -> dict[str, Any]:
        """Returns the nodes that these feed, nearest first, not entering the ops in `skip`."""
        order = list(names)
        found = {name: self.nodes[name] for name in order}
        for name in order:
            for node in self.consumers[name]:
                if node.name not in found and node.op not in skip:
                    found[node.name] = node
                    order.append(node.name)
        return found

    def with_functions(self, nodes: Iterable[Any]) -> Iterator[Any]:
        """Yields these nodes, and those in the functions that they call."""
        functions = {each.signature.name: each for each in self.graph_def.library.function}
        waiting = list(nodes)
        while waiting:
            node = waiting.pop()
            yield node
            for value in node.attr.values():
                for called in (value.func, *value.list.func):
                    if called.name in functions:
                        waiting += functions.pop(called.name).node_def
            if node.op in functions:
                waiting += functions.pop(node.op).node_def
