"""How classes, text, masks and images are read."""

from contextlib import suppress

import numpy as np

from deployments.contract.errors import LoadError
from deployments.contract.manifest import Readout
from deployments.contract.settings import Activation, Kind, OutputSettings, Scale
from deployments.outputs.classes import in_class_order
from deployments.prepare.labels.classes import Classes, Labels
from deployments.prepare.labels.source import LabelSource
from deployments.prepare.readouts.evidence import OutputSample, first_is_channels, is_vector, pick

# The usual class number for pixels that have none.
_IGNORED = 255


def plan_classes(evidence: OutputSample, settings: OutputSettings, source: LabelSource) -> Readout:
    row = evidence.row

    def fits_labels(name: str) -> bool:
        with suppress(LoadError):
            return bool(source.fitted(Classes(max(row[name].size, 2))))
        return False

    name = pick(
        evidence,
        settings,
        "classes",
        lambda name: is_vector(row[name]) or (row[name].dtype == np.uint8 and row[name].ndim == 1),
        lambda name: not evidence.why_no_scores(name),
        fits_labels,
        lambda name: (
            not any(name in evidence.classes_beside(each) for each in filter(evidence.is_ranked, row))
        ),
        lambda name: not evidence.is_ranked(name),
        lambda name: evidence.activation(name) != "none",
    )
    count = row[name].size
    classes = (
        _classes_of_ranks(evidence, settings, source.read(Classes(max(count, 2))), name)
        if settings.classes or evidence.is_ranked(name)
        else None
    )
    labels = source.of_one_score() if count == 1 else source.fitted(Classes(count))
    activation = evidence.still_to_apply(name, settings.activation, "sigmoid" if count == 1 else "softmax")
    return Readout(kind="classes", tensor=name, activation=activation, labels=labels, classes=classes)


def _classes_of_ranks(evidence: OutputSample, settings: OutputSettings, labels: Labels, name: str) -> str:
    """Finds the output that says which class each of the sorted scores in `name` is for."""
    count, problem = evidence.row[name].size, "no output says which class each is for"
    if count < max(len(labels), 2):
        problem = f"it has only the best {count}, and tagserve needs one for each class"
    else:
        for other in [settings.classes] if settings.classes else evidence.classes_beside(name):
            try:
                for row in evidence.rows:
                    in_class_order(row[name].reshape(-1), row[other], labels)
                return other
            except ValueError as error:
                problem = f"{other!r} does not place them: {error}"
    raise LoadError(
        f"{name!r} holds scores that are sorted, but {problem}. Set `output: {{kind: raw}}` to get the "
        "model's outputs as they are."
    )


def plan_text(evidence: OutputSample, settings: OutputSettings, source: LabelSource) -> Readout:
    row = evidence.row
    name = pick(
        evidence,
        settings,
        "text",
        lambda name: row[name].dtype.kind in "iO" or (row[name].dtype.kind == "f" and row[name].ndim >= 2),
        lambda name: row[name].dtype.kind != "f",
    )
    if row[name].dtype == object:
        return Readout(kind="text", tensor=name)
    classes = row[name].shape[-1] if row[name].dtype.kind == "f" else evidence.ctc_classes
    alphabet = list(settings.alphabet or source.alphabet(classes))
    if not alphabet:
        raise LoadError("A text model needs `output.alphabet`: its characters, in training order.")
    if classes is None and settings.blank is None:
        return Readout(kind="text", tensor=name, alphabet=tuple(alphabet))
    classes = classes or len(alphabet) + 1
    blank = -1 if settings.blank is None else settings.blank
    if not -classes <= blank < classes:
        raise LoadError(f"output.blank is {blank}, but the model has only {classes} classes.")
    if len(alphabet) == classes - 2 and blank == 0 and " " not in alphabet:
        alphabet.append(" ")  # as PaddleOCR does, whose files of characters lack it
    if len(alphabet) == classes - 1:
        alphabet.insert(blank % classes, "")
    elif len(alphabet) == classes and settings.blank is not None:
        alphabet[blank] = ""
    else:
        raise LoadError(
            f"output.alphabet has {len(alphabet)} characters, but the model has {classes} classes. "
            f"Give {classes - 1}, or give {classes} and say which is the blank with `output.blank`."
        )
    activation = evidence.still_to_apply(name, settings.activation, "softmax")
    return Readout(kind="text", tensor=name, alphabet=tuple(alphabet), activation=activation)


def plan_mask(evidence: OutputSample, settings: OutputSettings, source: LabelSource) -> Readout:
    name, first, channels = _planes(evidence, settings, "mask")
    activation: Activation = "none"  # the best of several classes is the same under any activation
    if channels == 1 and evidence.row[name].dtype.kind == "f":
        # A ReLU gives no logits.
        usual: Activation = "none" if evidence.last_ops[name] == "relu" else "sigmoid"
        labels, activation = source.of_one_score(), evidence.still_to_apply(name, settings.activation, usual)
    elif settings.threshold is not None:
        why = f"each pixel of {name!r} gets its best class"
        raise LoadError(f"The setting output.threshold can't be applied, because {why}. Remove it.")
    elif channels > 1:
        labels = source.fitted(Classes(channels))
    else:
        highest = max(
            (int(each[each != _IGNORED].max(initial=0)) for each in evidence.samples(name)), default=0
        )
        labels = source.fitted(Classes(None, highest, "either", has_gaps=True))
    return Readout(kind="mask", tensor=name, channels_first=first, labels=labels, activation=activation)


def plan_image(evidence: OutputSample, settings: OutputSettings, source: LabelSource) -> Readout:
    name, first, channels = _planes(evidence, settings, "image")
    if channels not in (1, 3, 4):
        raise LoadError(f"{name!r} has {channels} channels, so it is no image. Try `kind: mask`.")
    by_op: dict[str | None, Scale] = {"sigmoid": "0..1", "tanh": "-1..1"}
    shown = "0..255" if evidence.row[name].dtype.kind != "f" else by_op.get(evidence.last_ops[name])
    scale = settings.scale or shown or _range_of_image(evidence, name)
    return Readout(kind="image", tensor=name, channels_first=first, scale=scale)


def _planes(evidence: OutputSample, settings: OutputSettings, kind: Kind) -> tuple[str, bool, int]:
    """Returns the output that has values for each pixel, whether its channels come first, and how many."""
    row = evidence.row
    name = pick(
        evidence,
        settings,
        kind,
        lambda name: row[name].ndim in (2, 3) and row[name].dtype != object,
        lambda name: not first_is_channels(row[name].shape),
    )
    first = first_is_channels(shape := row[name].shape)
    return name, first, 1 if len(shape) == 2 else shape[0 if first else 2]


def _range_of_image(evidence: OutputSample, name: str) -> Scale:
    """Returns the range that the sample outputs lie in and make use of. The input's range breaks a tie."""
    ends = np.array([np.quantile(each, (0.01, 0.99)) for each in evidence.samples(name)] or [np.zeros(2)])
    low, high = ends.min(), ends.max()
    fits: dict[Scale, bool] = {
        "0..1": low >= -0.25 and high <= 1.25,
        "-1..1": -1.5 <= low < 0 and high <= 1.5,
        "0..255": low >= -64 and 16 < high <= 320,
    }
    for scale in (evidence.recipe.scale if evidence.recipe else "raw", *fits):
        if fits.get(scale):
            return scale
    raise LoadError(
        f"The values in {name!r} run from {low:.3g} to {high:.3g}, which is no usual range of an image. "
        "Set `output.scale` to `0..1`, `-1..1` or `0..255`, or `output.kind` to `raw`."
    )
