"""One caller for each protocol. Each sends an encoded image, and gives the model's only output."""

import asyncio
import base64
import itertools
import json
import ssl
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp
import grpc
import numpy as np

from deployments.contract.protos import open_inference, tf_serving

Caller = Callable[[str, bytes], Awaitable[list[float]]]

_INPUT, _OUTPUT = "image", "output_0"
_HEADER = struct.Struct(">IHI")


class Refused(Exception):
    """With the protocol's own status."""


class _Http:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def _post(self, path: str, body: bytes, **headers: str) -> tuple[bytes, Any]:
        async with self._session.post(path, data=body, headers=headers) as reply:
            if reply.status != 200:
                raise Refused(reply.status, await reply.text())
            return await reply.read(), reply.headers

    async def native(self, tag: str, image: bytes) -> list[float]:
        body, _ = await self._post(f"/predict/{tag}?raw=true", image)
        return json.loads(body)["predictions"][0]["outputs"][_OUTPUT]

    async def tf_serving(self, tag: str, image: bytes) -> list[float]:
        request = {"instances": [{"b64": base64.b64encode(image).decode()}]}
        body, _ = await self._post(f"/v1/models/{tag}:predict", json.dumps(request).encode())
        return json.loads(body)["predictions"][0]

    async def open_inference(self, tag: str, image: bytes) -> list[float]:
        name = "inference-header-content-length"
        body, headers = await self._post(f"/v2/models/{tag}/infer", image, **{name: "0"})
        return np.frombuffer(body[int(headers[name]) :], np.float32).tolist()


class _Grpc:
    def __init__(self, channel: Any, metadata: list[tuple[str, str]]) -> None:
        self._channel = channel
        self._metadata = metadata

    async def _call(self, path: str, request: Any) -> bytes:
        try:
            return await self._channel.unary_unary(path)(request.SerializeToString(), metadata=self._metadata)
        except grpc.aio.AioRpcError as error:
            raise Refused(error.code().name, error.details()) from None

    async def tf_serving(self, tag: str, image: bytes) -> list[float]:
        tensor = {"dtype": "DT_STRING", "tensor_shape": {"dim": [{"size": 1}]}, "string_val": [image]}
        request = tf_serving.PredictRequest(model_spec={"name": tag}, inputs={_INPUT: tensor})
        reply = await self._call("/tensorflow.serving.PredictionService/Predict", request)
        return list(tf_serving.PredictResponse.FromString(reply).outputs[_OUTPUT].float_val)

    async def open_inference(self, tag: str, image: bytes) -> list[float]:
        tensor = {"name": _INPUT, "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [image]}}
        request = open_inference.InferRequest(model_name=tag, inputs=[tensor])
        reply = await self._call("/inference.GRPCInferenceService/ModelInfer", request)
        return np.frombuffer(
            open_inference.InferResponse.FromString(reply).raw_output_contents[0], "<f4"
        ).tolist()


class _Tcp:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self.reading = asyncio.create_task(self._read())

    async def _read(self) -> None:
        """A second reply to one frame ends this with a KeyError."""
        try:
            while True:
                number, status, length = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
                reply = await self._reader.readexactly(length)
                self._waiting.pop(number).set_result((status, reply))
        finally:
            for future in self._waiting.values():
                if not future.done():
                    future.set_exception(ConnectionError("no reply"))

    async def send(self, target: bytes, payload: bytes) -> Any:
        if self.reading.done():
            raise ConnectionError("closed")
        self._waiting[number := next(self._numbers)] = reply = asyncio.Future()
        self._writer.write(_HEADER.pack(number, len(target), len(payload)) + target + payload)
        status, body = await reply
        if status != 200:
            raise Refused(status, body.decode())
        return json.loads(body)

    async def ask(self, tag: str, image: bytes) -> list[float]:
        return (await self.send(f"{tag}?raw=true".encode(), image))["predictions"][0]["outputs"][_OUTPUT]


@asynccontextmanager
async def connected(
    http_port: int, grpc_port: int, tcp_port: int, key: str | None = None, certificate: str | None = None
) -> AsyncIterator[dict[str, Caller]]:
    headers = {"authorization": f"Bearer {key}"} if key else {}
    tls = ssl.create_default_context(cafile=certificate) if certificate else None
    address, options = f"127.0.0.1:{grpc_port}", [("grpc.enable_http_proxy", 0)]
    if certificate:
        channel = grpc.aio.secure_channel(
            address, grpc.ssl_channel_credentials(Path(certificate).read_bytes()), options
        )
    else:
        channel = grpc.aio.insecure_channel(address, options)
    url, connector = (
        f"{'https' if tls else 'http'}://127.0.0.1:{http_port}",
        aiohttp.TCPConnector(limit=0, ssl=tls or True),
    )
    async with aiohttp.ClientSession(url, connector=connector, headers=headers) as session, channel:
        reader, writer = await asyncio.open_connection("127.0.0.1", tcp_port, ssl=tls)
        http, rpc, tcp = _Http(session), _Grpc(channel, list(headers.items())), _Tcp(reader, writer)
        try:
            if key:
                await tcp.send(b"", key.encode())
            yield {
                "native": http.native,
                "TensorFlow Serving REST": http.tf_serving,
                "TensorFlow Serving gRPC": rpc.tf_serving,
                "Open Inference REST": http.open_inference,
                "Open Inference gRPC": rpc.open_inference,
                "TCP": tcp.ask,
            }
        finally:
            tcp.reading.cancel()
            writer.close()
            await asyncio.gather(tcp.reading, return_exceptions=True)


def ask_each_protocol(
    http_port: int, grpc_port: int, tcp_port: int, tag: str, image: bytes, **access: Any
) -> dict[str, Any]:
    """By protocol: the output, or the error."""

    async def ask() -> dict[str, Any]:
        async with connected(http_port, grpc_port, tcp_port, **access) as callers:
            outcomes = await asyncio.gather(
                *(call(tag, image) for call in callers.values()), return_exceptions=True
            )
            return dict(zip(callers, outcomes, strict=True))

    return asyncio.run(ask())
