"""TensorFlow 1 frozen graphs and checkpoints, which come with no signature."""

import re
from pathlib import Path
from types import ModuleType

from deployments.contract.settings import Settings
from deployments.prepare.formats.base import Converted, head_of, only
from deployments.prepare.formats.graph import GraphFormat

_LENGTH = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_NODE = rb"\x0a" + _LENGTH + rb"\x0a" + _LENGTH + rb"[\w./>-]+\x12[\x01-\x7f][A-Z_]"
_GRAPH = re.compile(_NODE)
_TEXT_GRAPH = re.compile(rb"(?:\xef\xbb\xbf)?\s*node\s*\{")
# A meta graph opens with its list of ops, or else with its graph.
_META_GRAPH = re.compile(rb"\x0a" + _LENGTH + rb"\x12" + _LENGTH + rb"\x0a|\x12" + _LENGTH + _NODE)


class Tf1GraphFormat(GraphFormat):
    name = "tf1_graph"

    def recognises(self, head: bytes) -> bool:
        return any(pattern.match(head) for pattern in (_GRAPH, _TEXT_GRAPH, _META_GRAPH))

    def convert(
        self, files: list[Path], settings: Settings, module: ModuleType | None, out: Path
    ) -> Converted:
        from deployments.prepare.formats.tf1_graph import conversion

        frozen, texts = (
            [path for path in files if each.match(head_of(path))] for each in (_GRAPH, _TEXT_GRAPH)
        )
        metas = [path for path in files if path not in frozen + texts]
        # A text graph beside a checkpoint is the training graph, with no weights in it.
        if metas and not frozen:
            return conversion.convert_checkpoint(_newest(metas), settings.graph, out)
        return conversion.convert_frozen(only(frozen or texts), not frozen, settings.graph, out)


def _newest(metas: list[Path]) -> Path:
    """Training leaves one checkpoint per step, numbered at the end of the name."""
    if len({re.sub(r"\d+$", "", path.stem) for path in metas}) > 1:
        return only(metas)
    return max(metas, key=lambda path: (len(path.stem), path.stem))
