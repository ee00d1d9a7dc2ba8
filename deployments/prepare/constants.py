"""Values for the inputs of a signature that are not the image."""

import re
from collections.abc import Callable

import numpy as np

from deployments.contract.errors import LoadError, listing
from deployments.contract.settings import GraphSettings
from deployments.contract.signature import Constant, Signature
from deployments.prepare.formats.base import value_for_inference

_OF_WIDTH = re.compile(r"width(?:\s*/\s*([1-9]\d*))?(?:\s*-\s*(\d+))?")
_LARGEST_STRIDE = 16


def given_constants(signature: Signature, settings: GraphSettings) -> dict[str, Constant]:
    """Collects constants from the signature and the settings, and turns the training switches off."""
    given = {name.removesuffix(":0"): value for name, value in settings.constants.items()}
    constants = dict(signature.constants)
    for name, spec in signature.inputs.items():
        value = given.get(name, None if spec.shape else value_for_inference(name, spec.dtype))
        if value is None:
            continue
        if isinstance(value, str) and (rule := _OF_WIDTH.fullmatch(value)):
            divisor = int(rule[1] or 1)
            constants[name] = Constant(per_row=True, width_rule=(-int(rule[2] or 0) * divisor, divisor))
            continue
        try:
            array = np.array(value, spec.numpy_dtype)
        except (ValueError, OverflowError):
            raise LoadError(f"graph.constants: {name!r} takes {spec}, not {value!r}.") from None
        per_row = array.ndim == 0 and spec.shape is not None and len(spec.shape) == 1
        if not per_row and not spec.fits(array.shape):
            raise LoadError(f"graph.constants: {name!r} takes {spec}, not {value!r}.")
        constants[name] = Constant(value=str(value) if spec.dtype == "string" else value, per_row=per_row)
    return constants


def find_sequence_length(
    steps: Callable[[int], int], width: int, fixed_width: bool, names: list[str]
) -> Constant:
    """Finds the sequence length, or its rule. `steps` counts the model's time steps for an image width."""
    widths = [width] if fixed_width else range(width, width + _LARGEST_STRIDE + 1)
    seen = {each: steps(each) for each in widths}
    if fixed_width and seen[width]:
        return Constant(value=seen[width], per_row=True)
    for divisor in range(1, _LARGEST_STRIDE + 1) if seen[width] else ():
        least = seen[width] * divisor - width
        for offset in range(least, least + divisor):
            if all((each + offset) // divisor == count for each, count in seen.items()):
                return Constant(per_row=True, width_rule=(offset, divisor))
    raise LoadError(
        f"The model needs a sequence length in {listing(map(repr, names))}. Give it under "
        "`graph.constants`: a number, or a rule such as `width / 4`."
    )
