"""TensorFlow 1 frozen graphs and checkpoints, which come with no signature."""

from deployments.prepare.formats.graph import GraphFormat

_LENGTH = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
GRAPH = rb"\x0a" + _LENGTH + rb"\x0a" + _LENGTH + rb"[\w./>-]+\x12[\x01-\x7f][A-Z_]"
TEXT_GRAPH = rb"(?:\xef\xbb\xbf)?\s*node\s*\{"
# A meta graph opens with its list of ops, or else with its graph.
_META_GRAPH = rb"\x0a" + _LENGTH + rb"\x12" + _LENGTH + rb"\x0a|\x12" + _LENGTH + GRAPH

FORMAT = GraphFormat("tf1_graph", b"|".join([GRAPH, TEXT_GRAPH, _META_GRAPH]))
