"""What the formats that become a TensorFlow graph have in common.

Each writes a plain SavedModel, so that one walk of the graph finds the facts of them all.
"""

import re
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType

from deployments.contract.settings import Settings
from deployments.engines.tensorflow import TensorFlowEngine
from deployments.prepare.formats.base import Converted, FolderLayout, ModelFormat, OpenModel

ENDS = ("graph.inputs", "graph.outputs")
"""The settings that make a signature of a graph's nodes."""


@dataclass(eq=False)
class GraphFormat(ModelFormat):
    name: str
    """The format's name and its folder's, whose `conversion` module imports TensorFlow."""
    head: bytes
    """A pattern for its files' first bytes."""
    layout: FolderLayout | None = None
    parts: str | None = None
    reference_engine: str = TensorFlowEngine.name

    def recognises(self, head: bytes) -> bool:
        return bool(re.match(self.head, head, re.DOTALL))

    def convert(
        self, files: list[Path], settings: Settings, module: ModuleType | None, out: Path
    ) -> Converted:
        conversion = import_module(f"deployments.prepare.formats.{self.name}.conversion")
        converted: Converted = conversion.convert(files, settings, module, out)
        return converted

    def open(self, folder: Path) -> OpenModel:
        from deployments.prepare.formats.graph.opened import OpenGraph

        return OpenGraph(folder)
