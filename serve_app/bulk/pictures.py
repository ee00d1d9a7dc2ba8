"""Answers as a folder of pictures, which mirrors the folders of the photos."""

import itertools
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from deployments.contract.errors import TagserveError
from serve_app.bulk.files import absolute, as_path
from serve_app.bulk.formats import Csv, PredictionOrError
from serve_app.bulk.ledger import Ledger, OutputFile, Run, Seen, open_output
from serve_app.bulk.names import name_of
from serve_app.bulk.photos import Photo
from serve_app.client.results import Prediction

_INDEX = "index.csv"


def refuse_folder(folder: Path, may_exist: bool, others: Iterable[Path] = ()) -> None:
    """Raises unless the folder is empty or ours, and holds no `others`, since pictures overwrite files."""
    is_ours, headers = False, [Csv("", "picture", 1, each).header.encode() for each in (False, True)]
    with suppress(OSError), (folder / _INDEX).open("rb") as index:
        start = index.read(len(headers[1]))
        is_ours = any(each.startswith(start[: len(each)]) for each in headers)
    is_empty = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not (is_ours or is_empty) or any(absolute(each).is_relative_to(absolute(folder)) for each in others):
        raise TagserveError("bad_request", f"{folder} holds other files. Name a new or an empty folder.")
    if is_ours and not may_exist:
        raise TagserveError(
            "bad_request", f"{folder} exists. Pass --resume to go on with it, or --overwrite."
        )


class PictureOutput(OutputFile):
    """Masks and images, as the PNGs that the server sent."""

    def __init__(self, folder: Path, root: Path, run: Run) -> None:
        """Opens the output. `root` is the folder that holds all of the photos."""
        self._folder, self._root, self._taken = folder, root, Seen()
        folder.mkdir(parents=True, exist_ok=True)
        if run.overwrite:
            self._remove_listed()
        form = Csv(run.tag, "picture", 1, run.has_frames)
        self._index = Ledger(folder / _INDEX, form, run, lambda row: self._taken.add(row.first_cell))
        self.seen, self.takes_frames = self._index.seen, self._index.takes_frames

    def add(self, photo: Photo, answer: PredictionOrError) -> None:
        if isinstance(answer, TagserveError):
            self._index.add(photo, answer)
            return
        picture, suffix = self._render(photo, answer)
        (path := self._free_path(photo, suffix)).write_bytes(picture)
        self._list(photo, answer, path)

    def _render(self, photo: Photo, answer: Prediction) -> tuple[bytes, str]:
        """Returns the picture's file and its suffix."""
        if (png := answer.mask or answer.image) is None:
            raise TagserveError("model_error", "Its answer has no mask or image. See it with --format jsonl.")
        return png, ".png"

    def _list(self, photo: Photo, answer: Prediction, path: Path) -> None:
        self._index.add(photo, replace(answer, data={"picture": name_of(path.relative_to(self._folder))}))

    def _remove_listed(self) -> None:
        with open_output(self._folder / _INDEX, keep=True, overwrite=False) as index, suppress(ValueError):
            index.seek(0)
            for row in filter(None, Csv("", "picture").read(map(bytes.decode, index))):
                picture = absolute(self._folder / row.first_cell)
                if absolute(self._folder) in picture.parents:
                    picture.unlink(missing_ok=True)

    def _free_path(self, photo: Photo, suffix: str) -> Path:
        """Returns an unused path for a picture. If a.jpg has taken a.png, then a.png gets a-2.png."""
        source = as_path(photo.source)
        place = source.relative_to(self._root if self._root in source.parents else source.parent)
        if photo.place.frame is not None:
            place /= f"{photo.place.frame:06}"
        marks = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        names = (place.with_name(place.stem + mark + suffix) for mark in marks)
        paths = (self._folder / name for name in names if self._taken.add(name_of(name)))
        path = next(each for each in paths if not (photo.is_live and each.exists()))  # from a killed run
        path.parent.mkdir(parents=True, exist_ok=True)
        return path
