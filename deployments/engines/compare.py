"""Whether two sets of outputs are the same answer."""

import numpy as np

from deployments.contract.settings import Precision
from deployments.contract.signature import Tensors

# As fractions of an output's largest value.
_TOLERANCES: dict[Precision, float] = {"full": 1e-4, "reduced": 0.15}
# A card sums in another order than the CPU that made the probes.
_LEAST_ON_A_CARD = 1e-3


def tolerance_for(precision: Precision, on_gpu: bool) -> float:
    return max(_TOLERANCES[precision], _LEAST_ON_A_CARD if on_gpu else 0)


def difference(got: Tensors, expected: Tensors, tolerance: float = _TOLERANCES["full"]) -> str | None:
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
