"""Whether two sets of outputs are the same answer."""

import numpy as np

from deployments.contract.signature import Tensors

# As fractions of an output's largest value.
FULL_TOLERANCE = 1e-4
REDUCED_TOLERANCE = 0.15


def difference(got: Tensors, expected: Tensors, tolerance: float = FULL_TOLERANCE) -> str | None:
    """How they differ, or None if they agree."""
    for name, want in expected.items():
        have = got[name]
        if have.shape != want.shape:
            return f"{name!r} has shape {list(have.shape)} instead of {list(want.shape)}"
        if want.dtype.kind != "f":
            if not np.array_equal(have, want):
                return f"{name!r} has other values"
            continue
        peak = float(np.abs(want[np.isfinite(want)]).max(initial=0))
        allowed = max(tolerance, 10 * float(np.finfo(want.dtype).eps)) * peak + 1e-7
        if not np.allclose(have, want, rtol=0, atol=allowed, equal_nan=True):
            worst = float(np.nan_to_num(np.abs(have - want), nan=np.inf).max())
            return f"{name!r} is off by {worst:.2g} on values of up to {peak:.2g}"
    return None
