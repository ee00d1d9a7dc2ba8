"""TFLite files, float or quantized, which LiteRT runs."""

from pathlib import Path
from types import ModuleType

from deployments.contract.settings import Settings
from deployments.engines.litert import LiteRtEngine
from deployments.prepare.formats.base import Converted, ModelFormat, OpenModel, only


class TfliteFormat(ModelFormat):
    name = "tflite"
    reference_engine = LiteRtEngine.name

    def recognises(self, head: bytes) -> bool:
        return head[4:8] == b"TFL3"

    def convert(
        self, files: list[Path], settings: Settings, module: ModuleType | None, out: Path
    ) -> Converted:
        from deployments.prepare.formats.tflite.opened import convert

        return convert(only(files), out)

    def open(self, folder: Path) -> OpenModel:
        from deployments.prepare.formats.tflite.opened import OpenTflite

        return OpenTflite(folder)


FORMAT = TfliteFormat()
