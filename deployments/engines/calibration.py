"""The calibration photos, as inputs: some to tune int8 on, and the others to test every quick form."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image as Pillow

from deployments.contract.errors import TagserveError
from deployments.contract.images import to_send
from deployments.contract.manifest import Manifest
from deployments.contract.request import Image
from deployments.contract.signature import Tensors
from deployments.contract.source import CALIBRATION
from deployments.contract.tensors import join_rows
from deployments.engines.base import Unsuitable
from deployments.images.decode import opened, upright_pixels
from deployments.images.feeds import feed_image
from deployments.snapshots.hooks import Hooks, import_module
from deployments.snapshots.snapshot import Snapshot, file_digest

_LEAST_TO_TEST = 100
_LEAST_TO_TUNE, _MOST_TO_TUNE = 30, 100
LEAST_PHOTOS = _LEAST_TO_TUNE + _LEAST_TO_TEST
_ENOUGH_VIEWS = 2400
# Left, top, the part of each side that is kept, and -1 for a mirror image. The first is the photo itself.
_CROPS = [(0, 0, 1), (0.05, 0.05, 0.9), *((x, y, 0.85) for x, y in product((0, 0.15), repeat=2))]
_VIEWS = [(*crop, step) for crop in _CROPS for step in (1, -1)]
# Larger photos are thinned before they are cropped, or resizing their views would take minutes.
_ENOUGH_SIDE = 1024


class Calibration:
    def __init__(self, snapshot: Snapshot) -> None:
        """Raises `Unsuitable` if the model's answers can't be checked on these photos."""
        self._manifest = manifest = snapshot.manifest
        _check_model(manifest)
        self._user = Hooks.of(import_module(snapshot.folder / manifest.module) if manifest.module else None)
        # By content, or a photo could be tuned on and its copy tested.
        by_content = {file_digest(file): file for file in (snapshot.folder / CALIBRATION).glob("*")}
        files = [file for _, file in sorted(by_content.items()) if self._feed(file.read_bytes())]
        if len(files) < LEAST_PHOTOS:
            has = f"`calibration` has {len(files)} different photos that can be read"
            raise Unsuitable(f"{has}, and it takes {LEAST_PHOTOS}")
        count = min(len(files) // 4, len(files) - _LEAST_TO_TEST, _MOST_TO_TUNE)
        self._to_tune, self._to_test = files[:count], files[count:]

    def to_tune(self) -> list[Tensors]:
        return [self._feed(file.read_bytes()) for file in self._to_tune]

    def to_test(self) -> Iterator[Tensors]:
        """Yields each test photo, with crops and mirror images of it in further rows."""
        count = math.ceil(_ENOUGH_VIEWS / len(self._to_test))
        for file in self._to_test:
            yield join_rows([fed for view in _views(file, count) if (fed := self._feed(view))])

    def _feed(self, image: Image | TagserveError) -> Tensors:
        """Returns an image's inputs, or none if it can't be read."""
        endpoint = self._manifest.default
        assert endpoint.recipe
        with suppress(TagserveError):
            if not isinstance(image, TagserveError):
                return feed_image(image, endpoint.signature, endpoint.recipe, self._user, math.inf).inputs
        return {}


def _views(file: Path, count: int) -> Iterator[Image | TagserveError]:
    yield (data := file.read_bytes())
    whole = Pillow.fromarray(upright_pixels(opened(data, math.inf)))
    with suppress(ValueError):  # 16-bit pixels can't be thinned
        whole = whole.reduce(max(1, min(whole.size) // _ENOUGH_SIDE))
    for left, top, side, step in _VIEWS[1:count]:
        box = np.multiply([left, top, left + side, top + side], 2 * whole.size).round()
        view = whole.crop(tuple(box))
        yield to_send(np.asarray(view)[:, ::step])


def _check_model(manifest: Manifest) -> None:
    signature, recipe = manifest.default.signature, manifest.default.recipe
    if recipe is None or manifest.default.readout.kind != "classes" or len(signature.outputs) > 1:
        raise Unsuitable("its answers can be checked only for a classifier of images with one output")
    if manifest.default.candidates:
        raise Unsuitable("it is tuned on photos, and their preprocessing is unknown")
    (shape,) = (each.shape or () for each in signature.outputs.values())
    if manifest.default.readout.threshold is not None and set(shape[1:]) - {1}:
        raise Unsuitable("only the top class is checked, and not which classes pass its `threshold`")
    if (
        len(signature.inputs) > 1
        or not signature.batchable
        or (None in recipe.size and recipe.feed == "pixels")
    ):
        raise Unsuitable("it needs a model that takes batches of images of one size, and no other input")
