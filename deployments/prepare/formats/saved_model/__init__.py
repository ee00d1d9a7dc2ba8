"""SavedModels of TensorFlow 1 and 2, with all their signatures."""

from pathlib import Path
from types import ModuleType

from deployments.contract.settings import Settings
from deployments.prepare.formats.base import Converted, FolderLayout, only
from deployments.prepare.formats.graph import GraphFormat

LAYOUT = FolderLayout("saved_model.pb", "variables", ("assets", "assets.extra"))


class SavedModelFormat(GraphFormat):
    name = "saved_model"
    layout = LAYOUT

    def recognises(self, head: bytes) -> bool:
        return head.startswith((b"\x08\x01\x12", b"saved_model_schema_version"))

    def convert(
        self, files: list[Path], settings: Settings, module: ModuleType | None, out: Path
    ) -> Converted:
        from deployments.prepare.formats.saved_model.conversion import convert

        return convert(only(files), settings.graph, out)
