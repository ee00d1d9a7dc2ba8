"""OCR output as text."""

import numpy as np

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Readout
from deployments.contract.request import Prediction
from deployments.outputs.classes import activate, finite, shortest


def read_text(values: np.ndarray, readout: Readout) -> Prediction:
    """Reads text from scores as [time, classes], or from class numbers or strings that the graph decoded.

    Scores also give a confidence: the chance of the least certain character.
    """
    if values.dtype == object:
        return {"text": b"".join(values.flat).decode(errors="replace")}
    peaks = None
    if values.dtype.kind == "f":
        table = finite(activate(values.reshape(-1, values.shape[-1]), readout.activation))
        best = table.argmax(axis=-1)
        # Greedy CTC: a run is one character, and the blank, which has no text, ends a run.
        starts = np.flatnonzero(np.diff(best, prepend=-1))
        numbers = best[starts]
        peaks = np.maximum.reduceat(table.max(axis=-1), starts)
    else:
        numbers = values[values >= 0]
    if numbers.size and numbers.max() >= len(readout.alphabet):
        raise TagserveError(
            "model_error",
            f"The model read character {numbers.max()}, but `output.alphabet` has only "
            f"{len(readout.alphabet)}. Give the alphabet that the model was trained with.",
        )
    characters = [readout.alphabet[number] for number in numbers.tolist()]
    if peaks is None:
        return {"text": "".join(characters)}
    written = peaks[[bool(each) for each in characters]] if any(characters) else peaks
    return {"text": "".join(characters), "confidence": shortest(written.min())}
