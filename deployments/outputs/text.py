"""OCR output as text."""

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Readout


def read_text(values: np.ndarray, readout: Readout) -> str:
    """Takes scores as [time, classes], or class numbers or strings that the graph has decoded."""
    if values.dtype == object:
        return b"".join(values.flat).decode(errors="replace")
    if values.dtype.kind == "f":
        best = values.reshape(-1, values.shape[-1]).argmax(axis=-1)
        # Greedy CTC: a run is one character, and the blank, which has no text, ends a run.
        numbers = best[np.diff(best, prepend=-1) != 0]
    else:
        numbers = values[values >= 0]
    if numbers.size and numbers.max() >= len(readout.alphabet):
        raise TagserveError(
            "model_error",
            f"The model read character {numbers.max()}, but `output.alphabet` has only "
            f"{len(readout.alphabet)}. Give the alphabet that the model was trained with.",
        )
    return "".join(readout.alphabet[number] for number in numbers.tolist())
