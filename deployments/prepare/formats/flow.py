"""The facts that any graph of operations gives away, whichever format spells it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from deployments.contract.signature import Signature, Tensors
from deployments.prepare.formats.base import Fetch, LastOp, ModelFacts

_SHAPES = re.compile(r"shapen?|size|rank")
_PASSES_ON = re.compile(
    r"identity|reshape|flatten|(un)?squeeze|expanddims|cast|transpose|stopgradient|ensureshape"
    r"|(de)?quantize(linear)?"
)
_ARITHMETIC = re.compile(r"mul|(real)?div|sub|add(v2)?|biasadd")
_MOVES_PIXELS = re.compile(
    _PASSES_ON.pattern + r"|resize.*|pad.*|(strided)?slice|reverse(v2)?|tile|switch|merge|gather(v2)?"
    r"|(un)?pack|splitv?|concat.*"
)
_ON_IMAGES = re.compile(r".*conv(2d.*)?|resize.*|(max|avg|average)pool(2d)?")
_LAYERS = re.compile(r".*(matmul|conv[23]d|conv$|gemm|fullyconnected|einsum).*")
_LAST_OPS: dict[str, LastOp] = {
    "softmax": "softmax",
    "sigmoid": "sigmoid",
    "logistic": "sigmoid",
    "tanh": "tanh",
    "relu": "relu",
    "relu6": "relu",
}


@dataclass(frozen=True)
class Op:
    name: str
    inputs: Sequence[str]
    outputs: Sequence[str]

    @property
    def kind(self) -> str:
        """The op's name in a form that all formats share: `ExpandDims` and `EXPAND_DIMS` are one kind."""
        return self.name.replace("_", "").lower()


class FlowFacts(ModelFacts):
    """Facts read from a list of ops. A subclass says how to `fetch` a tensor by its name in them."""

    def __init__(self, ops: Iterable[Op], signature: Signature) -> None:
        self._signature = signature
        self._makers: dict[str, Op] = {}
        self._readers: dict[str, list[Op]] = defaultdict(list)
        for op in ops:
            self._makers |= dict.fromkeys(op.outputs, op)
            for tensor in op.inputs:
                self._readers[tensor].append(op)
        self.layer_names = self._makers.keys()
        self.depth = sum(bool(_LAYERS.fullmatch(op.kind)) for op in self._makers.values())
        self.works_on_images = any(_ON_IMAGES.fullmatch(op.kind) for op in self._makers.values())

    def fetch(self, tensor: str, inputs: Tensors) -> np.ndarray:
        raise NotImplementedError

    def last_op(self, output: str) -> LastOp | None:
        op = self._makers.get(self._signature.outputs[output].graph_name)
        while op and _PASSES_ON.fullmatch(op.kind):
            op = self._makers.get(op.inputs[0])
        return _LAST_OPS.get(op.kind) if op else None

    def head_ops(self, output: str) -> set[str]:
        waiting, seen, kinds = [self._signature.outputs[output].graph_name], set(), set()
        while waiting:
            op = self._makers.get(tensor := waiting.pop())
            if op and tensor not in seen and not (_LAYERS.fullmatch(op.kind) or _SHAPES.fullmatch(op.kind)):
                seen.add(tensor)
                kinds.add(op.kind)
                waiting += op.inputs
        return kinds

    def first_op(self, name: str) -> Op | None:
        """Returns the first op on an input that does more than move its pixels."""
        ops = self._readers[self._signature.inputs[name].graph_name]
        while len(ops) == 1 and _MOVES_PIXELS.fullmatch(ops[0].kind):
            ops = self._readers[ops[0].outputs[0]]
        return ops[0] if len(ops) == 1 else None

    def first_arithmetic(self, name: str) -> list[Fetch]:
        reached, results = [self._signature.inputs[name].graph_name], list[Fetch]()
        for op in (op for tensor in reached for op in self._readers[tensor]):
            if _ARITHMETIC.fullmatch(op.kind):
                results.append(partial(self.fetch, op.outputs[0]))
            elif _SHAPES.fullmatch(op.kind):
                continue
            elif not _MOVES_PIXELS.fullmatch(op.kind):
                break
            reached += [each for each in op.outputs if each not in reached]
        return results
