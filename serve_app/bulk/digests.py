"""Keeps two models that had one version number from sharing an output of tensors."""

import json
from pathlib import Path

from deployments.contract.errors import TagserveError
from serve_app.client.results import Prediction


class Digests:
    """The digest of each version that has rows in an output. They are kept in a file beside it."""

    def __init__(self, output: Path, is_new: bool) -> None:
        self._output, self._file = output, output.with_name(f"{output.name}.digests")
        if is_new:
            self._file.unlink(missing_ok=True)
        try:
            self._known: dict[str, str] = dict(json.loads(self._file.read_bytes()))
        except FileNotFoundError:
            self._known = {}
        except (ValueError, TypeError):
            message = f"{output} can't be resumed: {self._file} is damaged."
            raise TagserveError("bad_request", f"{message} Pass --overwrite, or name a new file.") from None

    def check(self, answer: Prediction) -> None:
        """Call it before the answer's row is written."""
        if not answer.digest:  # a pipeline has none
            return
        if (version := str(answer.version)) not in self._known:
            self._known[version] = answer.digest
            draft = self._file.with_name(f"{self._file.name}.new")
            draft.write_text(json.dumps(self._known))
            draft.replace(self._file)
        elif self._known[version] != answer.digest:
            raise TagserveError(
                "bad_request",
                f"Version {version} of {answer.model} has other files or settings than those that gave the "
                f"rows in {self._output}. Put those back and pass --resume, or start again with --overwrite.",
            )
