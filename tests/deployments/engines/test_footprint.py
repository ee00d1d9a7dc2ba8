"""The probe that measures a model of open size."""

from types import SimpleNamespace

import numpy as np
import pytest

from deployments.contract.signature import Signature, TensorSpec
from deployments.engines.footprint import bytes_per_element


@pytest.mark.parametrize(
    ("shape", "measured"), [((None, None, None, 3), True), ((None, None, 32), True), ((None, None), False)]
)
def test_no_side_grows_so_long_that_attention_would_take_the_machine(shape, measured):
    spec = TensorSpec(dtype="float32", shape=shape, graph_name="x")
    default = SimpleNamespace(signature=Signature(inputs={"x": spec}, outputs={"y": spec}, rowwise=True))
    probe = SimpleNamespace(signature="serve", inputs={"x": np.zeros([1, *(n or 16 for n in shape[1:])])})
    manifest, sides = SimpleNamespace(default_signature="serve", default=default), []
    executor = SimpleNamespace(run=lambda _, inputs: sides.append(max(inputs["x"].shape)))
    bytes_per_element(executor, SimpleNamespace(manifest=manifest, probes=lambda: [probe]))
    assert 500 < max(sides) <= 2048 if measured else not sides
