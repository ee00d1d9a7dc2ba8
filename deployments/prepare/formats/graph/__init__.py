"""What the formats that become a TensorFlow graph have in common.

Each writes a plain SavedModel, so that one walk of the graph finds the facts of them all.
"""

from pathlib import Path

from deployments.engines.tensorflow import TensorFlowEngine
from deployments.prepare.formats.base import Format, OpenModel


class GraphFormat(Format):
    reference_engine = TensorFlowEngine.name

    def open(self, folder: Path) -> OpenModel:
        from deployments.prepare.formats.graph.opened import OpenGraph

        return OpenGraph(folder)
