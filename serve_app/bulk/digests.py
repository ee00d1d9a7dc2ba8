"""Keeps two models that had one version number from sharing an output of tensors."""

import json
from pathlib import Path

from deployments.contract.errors import TagserveError
from serve_app.bulk.formats import PredictionOrError
from serve_app.bulk.ledger import OutputFile
from serve_app.bulk.photos import Photo
from serve_app.client.results import Prediction


class CheckingDigests(OutputFile):
    """An output, with a file beside it that holds the digest of each version that has rows in it."""

    def __init__(self, output: OutputFile, path: Path) -> None:
        self._output, self._path, self._file = output, path, path.with_name(f"{path.name}.digests")
        self.seen, self.takes_frames = output.seen, output.takes_frames
        if not len(self.seen):
            self._file.unlink(missing_ok=True)
        try:
            self._known: dict[str, str] = dict(json.loads(self._file.read_bytes()))
        except FileNotFoundError:
            self._known = {}
        except (ValueError, TypeError):
            message = f"{path} can't be resumed: {self._file} is damaged."
            raise TagserveError("bad_request", f"{message} Pass --overwrite, or name a new file.") from None

    def add(self, photo: Photo, answer: PredictionOrError) -> None:
        if isinstance(answer, Prediction) and answer.digest:  # a pipeline has none
            self._check(answer)
        self._output.add(photo, answer)

    def finish(self) -> None:
        self._output.finish()

    def _check(self, answer: Prediction) -> None:
        if (version := str(answer.version)) not in self._known:
            self._known[version] = answer.digest
            draft = self._file.with_name(f"{self._file.name}.new")
            draft.write_text(json.dumps(self._known))
            draft.replace(self._file)
        elif self._known[version] != answer.digest:
            raise TagserveError(
                "bad_request",
                f"Version {version} of {answer.model} has other files or settings than those that gave the "
                f"rows in {self._path}. Put those back and pass --resume, or start again with --overwrite.",
            )
