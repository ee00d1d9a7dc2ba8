"""The facts that any graph of operations gives away, whichever format spells it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from deployments.contract.signature import Signature, Tensors
from deployments.prepare.formats.base import Facts, Fetch, LastStep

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
_LAST_STEPS: dict[str, LastStep] = {
    "softmax": "softmax",
    "sigmoid": "sigmoid",
    "logistic": "sigmoid",
    "tanh": "tanh",
    "relu": "relu",
    "relu6": "relu",
}


@dataclass(frozen=True)
class Step:
    op: str
    inputs: Sequence[str]
    outputs: Sequence[str]

    @property
    def kind(self) -> str:
        """`ExpandDims` and `EXPAND_DIMS` are one kind."""
        return self.op.replace("_", "").lower()


class FlowFacts(Facts):
    """A subclass says how to `fetch` a tensor, which is named as in the steps and the signature."""

    def __init__(self, steps: Iterable[Step], signature: Signature) -> None:
        self._signature = signature
        self._makers: dict[str, Step] = {}
        self._readers: dict[str, list[Step]] = defaultdict(list)
        for step in steps:
            self._makers |= dict.fromkeys(step.outputs, step)
            for tensor in step.inputs:
                self._readers[tensor].append(step)
        self.layer_names = self._makers.keys()
        self.works_on_images = any(_ON_IMAGES.fullmatch(step.kind) for step in self._makers.values())

    def fetch(self, tensor: str, inputs: Tensors) -> np.ndarray:
        raise NotImplementedError

    def last_step(self, output: str) -> LastStep | None:
        step = self._makers.get(self._signature.outputs[output].graph_name)
        while step and _PASSES_ON.fullmatch(step.kind):
            step = self._makers.get(step.inputs[0])
        return _LAST_STEPS.get(step.kind) if step else None

    def last_ops(self, output: str) -> set[str]:
        waiting, seen, kinds = [self._signature.outputs[output].graph_name], set(), set()
        while waiting:
            step = self._makers.get(tensor := waiting.pop())
            if (
                step
                and tensor not in seen
                and not (_LAYERS.fullmatch(step.kind) or _SHAPES.fullmatch(step.kind))
            ):
                seen.add(tensor)
                kinds.add(step.kind)
                waiting += step.inputs
        return kinds

    def first_arithmetic(self, name: str) -> list[Fetch]:
        reached, results = [self._signature.inputs[name].graph_name], list[Fetch]()
        for step in (step for tensor in reached for step in self._readers[tensor]):
            if _ARITHMETIC.fullmatch(step.kind):
                results.append(partial(self.fetch, step.outputs[0]))
            elif _SHAPES.fullmatch(step.kind):
                continue
            elif not _MOVES_PIXELS.fullmatch(step.kind):
                break
            reached += [each for each in step.outputs if each not in reached]
        return results
