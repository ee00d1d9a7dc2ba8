"""TF.js models, of layers or of a graph: a JSON file, with its weights in shards beside it."""

from deployments.prepare.formats.graph import GraphFormat

KEYS = rb'"(?:modelTopology|weightsManifest)"\s*:|"format"\s*:\s*"(?:layers|graph)-model"'

FORMAT = GraphFormat(
    "tfjs",
    rb"(?:\xef\xbb\xbf)?\s*\{.*(?:" + KEYS + rb")",
    parts=r".*\.bin|.*shard\d+(of\d+)?",
)
