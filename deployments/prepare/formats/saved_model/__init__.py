"""SavedModels of TensorFlow 1 and 2, with all their signatures."""

from deployments.prepare.formats.base import FolderLayout
from deployments.prepare.formats.graph import GraphFormat

LAYOUT = FolderLayout("saved_model.pb", ("variables", "assets", "assets.extra"))
FORMAT = GraphFormat("saved_model", rb"\x08\x01\x12|saved_model_schema_version", LAYOUT)
