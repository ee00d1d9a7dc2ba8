"""Keras 2 and 3: archives, HDF5 files, and an architecture in JSON beside its weights."""

import re
from pathlib import Path
from types import ModuleType

from deployments.contract.settings import Settings
from deployments.prepare.formats.base import Converted
from deployments.prepare.formats.graph import GraphFormat

_HEAD = re.compile(
    rb"\x89HDF\r\n\x1a\n"
    rb"|PK\x03\x04.{26}(?:metadata\.json|config\.json|model\.weights|assets/)"
    rb'|(?:\xef\xbb\xbf)?\s*\{.*"class_name"\s*:',
    re.DOTALL,
)


class KerasFormat(GraphFormat):
    name = "keras"

    def recognises(self, head: bytes) -> bool:
        return bool(_HEAD.match(head))

    def convert(
        self, files: list[Path], settings: Settings, module: ModuleType | None, out: Path
    ) -> Converted:
        from deployments.prepare.formats.keras import tracing
        from deployments.prepare.formats.keras.files import read_model

        return tracing.convert(read_model(files), settings, module, out)
