"""Message classes for the `.proto` files here. After editing one, run `make protos`.

They are built from compiled descriptors in a pool of their own. Generated modules would tie us
to one release of protobuf, and could clash with a client's in the same process.
"""

from importlib.resources import files
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from deployments.contract.errors import TagserveError

Message = Any

_POOL = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString(
    (files(__name__) / "compiled.binpb").read_bytes()
).file:
    _POOL.Add(_file)


def _messages(file: str) -> SimpleNamespace:
    described = _POOL.FindFileByName(file).message_types_by_name
    return SimpleNamespace(
        **{name: message_factory.GetMessageClass(each) for name, each in described.items()}
    )


tf_serving = _messages("tf_serving.proto")
open_inference = _messages("open_inference.proto")
health = _messages("health.proto")


def parse(kind: Any, data: bytes) -> Message:
    try:
        return kind.FromString(data)
    except DecodeError:
        message = "The message is damaged, cut short or of another type than this method takes."
        raise TagserveError("bad_request", message) from None
