"""ONNX files, which ONNX Runtime runs."""

import re
from pathlib import Path
from types import ModuleType

from deployments.contract.settings import Settings
from deployments.engines.onnx_runtime import OnnxRuntimeEngine
from deployments.prepare.formats.base import Converted, ModelFormat, OpenModel, only

# An ONNX file starts with its version and any empty or numeric fields, then a text or its graph.
_HEAD = re.compile(
    rb"\x08[\x03-\x1f](?:[\x12\x1a\x22\x32]\x00|\x28[\x00-\x7f])*"
    rb"(?:[\x12\x1a\x22\x32][\x01-\x7f]\w|\x3a[\x80-\xff]{0,4}[\x00-\x7f]\x0a)"
)


class OnnxFormat(ModelFormat):
    name = "onnx"
    reference_engine = OnnxRuntimeEngine.name
    parts = r".*[._]data|.*\.bin"

    def recognises(self, head: bytes) -> bool:
        return bool(_HEAD.match(head))

    def convert(
        self, files: list[Path], settings: Settings, module: ModuleType | None, out: Path
    ) -> Converted:
        from deployments.prepare.formats.onnx.opened import convert

        return convert(only(files), settings.graph.outputs, out)

    def open(self, folder: Path) -> OpenModel:
        from deployments.prepare.formats.onnx.opened import OpenOnnx

        return OpenOnnx(folder)


FORMAT = OnnxFormat()
