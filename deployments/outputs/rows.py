"""Takes one row's part of a batch's outputs."""

import numpy as np

from deployments.contract.signature import Signature, Tensors


def row_of(outputs: Tensors, signature: Signature, index: int) -> Tensors:
    row = {
        name: array[index, ...] if name in signature.row_outputs else array for name, array in outputs.items()
    }
    return unpadded(row, signature)


def unpadded(outputs: Tensors, signature: Signature) -> Tensors:
    """Drops padding that only other requests' rows needed, so that no answer depends on them."""
    trimmed = dict(outputs)
    for name, array in outputs.items():
        if signature.outputs[name].padded:
            used = np.flatnonzero((np.atleast_2d(array) != -1).any(axis=0))
            trimmed[name] = array[..., : used[-1] + 1 if used.size else 0]
    return trimmed
