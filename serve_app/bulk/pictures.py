"""Answers as a folder of pictures, which mirrors the folders of the photos."""

import itertools
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from deployments.contract.errors import TagserveError
from serve_app.bulk.formats import Csv, PredictionOrError, name_of
from serve_app.bulk.ledger import Ledger, OutputFile, Run, Seen, open_output
from serve_app.bulk.photos import absolute
from serve_app.client.results import Prediction

_INDEX = "index.csv"

Render = Callable[[Path, Prediction], bytes]


def own_png(file: Path, answer: Prediction) -> bytes:
    if (png := answer.mask or answer.image) is None:
        raise TagserveError("model_error", "Its answer has no mask or image. See it with --format jsonl.")
    return png


def refuse_folder(folder: Path, may_exist: bool, others: Iterable[Path] = ()) -> None:
    """Raises unless the folder is empty or ours, and holds no `others`, since pictures overwrite files."""
    is_ours, header = False, Csv("", "picture").header.encode()
    with suppress(OSError), (folder / _INDEX).open("rb") as index:
        is_ours = header.startswith(index.read(len(header)))
    is_empty = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not (is_ours or is_empty) or any(absolute(each).is_relative_to(absolute(folder)) for each in others):
        raise TagserveError("bad_request", f"{folder} holds other files. Name a new or an empty folder.")
    if is_ours and not may_exist:
        raise TagserveError(
            "bad_request", f"{folder} exists. Pass --resume to go on with it, or --overwrite."
        )


class PictureOutput(OutputFile):
    def __init__(self, folder: Path, root: Path, suffix: str, render: Render, run: Run) -> None:
        """Opens the output. `root` is the folder that holds all of the photos."""
        self._folder, self._root, self._suffix, self._render = folder, root, suffix, render
        self._taken = Seen()
        folder.mkdir(parents=True, exist_ok=True)
        if run.overwrite:
            self._remove_listed()
        self._index = Ledger(
            folder / _INDEX, Csv(run.tag, "picture"), run, lambda row: self._taken.add(row.first_cell)
        )
        self.seen = self._index.seen

    def add(self, file: Path, answer: PredictionOrError) -> None:
        if isinstance(answer, Prediction):
            picture, name = self._render(file, answer), self._free_name(file)
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / name).write_bytes(picture)
            answer = replace(answer, data={"picture": name_of(name)})
        self._index.add(file, answer)

    def _remove_listed(self) -> None:
        with open_output(self._folder / _INDEX, keep=True, overwrite=False) as index, suppress(ValueError):
            index.seek(0)
            for row in filter(None, Csv("", "picture").read(map(bytes.decode, index))):
                picture = absolute(self._folder / row.first_cell)
                if absolute(self._folder) in picture.parents:
                    picture.unlink(missing_ok=True)

    def _free_name(self, file: Path) -> Path:
        """Returns an unused name for a picture. If a.jpg has taken a.png, then a.png gets a-2.png."""
        place = absolute(file).relative_to(self._root)
        marks = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        names = (place.with_name(place.stem + mark + self._suffix) for mark in marks)
        return next(name for name in names if self._taken.add(name_of(name)))
