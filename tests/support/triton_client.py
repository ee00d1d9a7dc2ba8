"""Run by tritonclient's own Python: usage: http|grpc ADDRESS IMAGE. Prints what the server said, as JSON."""

import json
import queue
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
from tritonclient.utils import InferenceServerException

protocol, address, image = sys.argv[1:]
triton = import_module(f"tritonclient.{protocol}")
client = triton.InferenceServerClient(address)
as_json = {"as_json": True} if protocol == "grpc" else {}


def tensor(name, array, datatype, **options):
    made = triton.InferInput(name, list(array.shape), datatype)
    made.set_data_from_numpy(array, **options)
    return made


def error(call):
    try:
        call()
    except InferenceServerException as caught:
        return f"{caught.status()} {caught.message()}"


def scores(inputs, **options):
    return client.infer("shapes", inputs, **options).as_numpy("output_0").tolist()


numbers = np.load(f"{image}.npy")
plain = [tensor("image", numbers, "FP32")]
config = client.get_model_config("shapes", **as_json)
index = client.get_model_repository_index(**as_json)
classified = client.infer(
    "shapes", plain, outputs=[triton.InferRequestedOutput("output_0", class_count=2)], request_id="r7"
)
pair = [tensor("a", np.int64([4]), "INT64"), tensor("s", np.array([b"\xff\0"], object), "BYTES")]
paired = client.infer("plain", pair, "3", parameters={"signature": "pair"})
said = {
    "health": [
        client.is_server_live(),
        client.is_server_ready(),
        *map(client.is_model_ready, ("shapes", "broken", "none")),
    ],
    "extensions": client.get_server_metadata(**as_json)["extensions"],
    "metadata": client.get_model_metadata("shapes", **as_json),
    "config": config.get("config", config),
    "index": {each["name"]: each["state"] for each in (index["models"] if as_json else index)},
    "id": classified.get_response(**as_json)["id"],
    "classes": [each.decode() for each in classified.as_numpy("output_0")[0]],
    "pair": [paired.as_numpy("twice").tolist(), paired.as_numpy("text")[0].hex()],
    "scores": [
        scores(plain),
        scores([tensor("image", np.array([Path(image).read_bytes()], object), "BYTES")]),
    ],
    "errors": [
        error(lambda: client.infer("none", plain)),
        error(lambda: client.infer("shapes", [tensor("image", numbers.astype(np.int32), "INT32")])),
        error(lambda: client.infer("shapes", [tensor("image", numbers[:, :9], "FP32")])),
        error(lambda: client.unload_model("shapes")),
        error(lambda: client.get_inference_statistics("none")),
        error(lambda: client.get_inference_statistics("shapes", "9")),
    ],
}
for algorithm in ("gzip", "deflate"):
    names = (
        ("compression_algorithm",)
        if as_json
        else ("request_compression_algorithm", "response_compression_algorithm")
    )
    said["scores"].append(
        scores([tensor("image", numbers.repeat(30, 0), "FP32")], **dict.fromkeys(names, algorithm))[-1:]
    )
if protocol == "http":
    outputs = [triton.InferRequestedOutput("output_0", binary_data=False)]
    said["scores"].append(scores([tensor("image", numbers, "FP32", binary_data=False)], outputs=outputs))
else:
    replies = queue.Queue()
    client.start_stream(lambda result, error: replies.put(error or result))
    for tag in ("none", "shapes"):
        client.async_stream_infer(tag, plain)
    assert "no model" in replies.get(timeout=60).message()
    said["scores"].append(replies.get(timeout=60).as_numpy("output_0").tolist())
    client.stop_stream()
said["statistics"] = [
    client.get_inference_statistics(*about, **as_json)["model_stats"]
    for about in ((), ("shapes",), ("shapes", "1"))
]
print(json.dumps(said))
