"""Whether a detector gives pixels or fractions."""

import numpy as np

from deployments.contract.errors import LoadError
from deployments.contract.settings import BoxUnits
from deployments.outputs.boxes import LARGEST_FRACTION


def shown_units(coordinates: list[np.ndarray], quantile: float = 0.99) -> BoxUnits | None:
    """Decides the units once for the model, since one image's boxes may all lie near the corner."""
    values = np.concatenate([[], *(each.ravel() for each in coordinates)])
    if (values := values[values > 0]).size:  # the rest are padding
        reach = np.quantile(values, quantile, method="higher")  # of thousands of anchors, a few are wild
        if not LARGEST_FRACTION / 2 < reach <= LARGEST_FRACTION:
            return "pixels" if reach > LARGEST_FRACTION else "fraction"
    return None


def unknown_units(name: str) -> LoadError:
    return LoadError(
        f"The model's answers to sample pictures don't show the units of the boxes in {name!r}. Set "
        "`output: {box_units: pixels}` if they are pixels of its input, or `output: {box_units: fraction}` "
        "if they run from 0 to 1."
    )
