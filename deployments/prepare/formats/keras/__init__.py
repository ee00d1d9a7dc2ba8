"""Keras 2 and 3: archives, HDF5 files, and an architecture in JSON beside its weights."""

from deployments.prepare.formats import tfjs
from deployments.prepare.formats.graph import GraphFormat

_ARCHIVE = rb"PK\x03\x04.{26}(?:metadata\.json|config\.json|model\.weights|assets/)"
_ARCHITECTURE = rb"(?:\xef\xbb\xbf)?\s*\{(?!.*(?:" + tfjs.KEYS + rb')).*"class_name"\s*:'

FORMAT = GraphFormat(
    "keras",
    b"|".join([rb"\x89HDF\r\n\x1a\n", _ARCHIVE, _ARCHITECTURE]),
)
