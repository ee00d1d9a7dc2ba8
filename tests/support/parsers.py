"""Every parser that this project wrote, as a function of bytes with some well-formed samples.

Each function says whether it accepted the bytes, and fails unless it refused them on purpose.
"""

import base64
import gzip
import io
import json
import logging
import tarfile
import tempfile
import zipfile
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np

from deployments.codecs.json_reader import read_object, to_array
from deployments.contract import npz, protos
from deployments.contract.errors import TagserveError
from deployments.contract.findings import Hints
from deployments.contract.limits import Limits
from deployments.contract.model_config import read_config_file
from deployments.contract.settings_file import read_settings
from deployments.prepare.formats.archives import unpack
from deployments.prepare.formats.keras.arithmetic import read_arithmetic
from deployments.prepare.formats.tfjs.files import read_model
from deployments.prepare.formats.tflite.metadata import read_metadata
from deployments.prepare.labels.classes import Classes
from deployments.prepare.labels.files import read_alphabet, read_labels
from deployments.prepare.scaling.decision import decide_scale
from deployments.prepare.scaling.evidence import Behaviour
from deployments.router.listeners.grpc import Call
from deployments.sources.code.findings import find
from deployments.sources.triton_config import read_triton_config
from tests.support.bytecode import STORED
from tests.support.echo import Echo
from tests.support.frames import all_replies, frame
from tests.support.tflite_metadata import tflite_metadata
from tests.support.training_code import SCRIPTS, notebook

echo = cache(lambda: Echo(max_body_mb=1))
_LONG = json.dumps(np.arange(240).reshape(4, 20, 3).tolist())
_FORM = b'--b\r\nContent-Disposition: form-data; name="top_k"\r\n\r\n2\r\n--b\r\nContent-Disposition: form-data; name="f"; filename="a"\r\n\r\n\xff\xd8\xff\r\n--b--\r\n'
_BINARY = (
    b'{"inputs":[{"name":"x_bytes","datatype":"BYTES","shape":[2],"parameters":{"binary_data_size":11}}]}'
)


def _http(path, data, **headers):
    before = echo().calls
    status, _, body = echo().post(path, data, **headers)
    assert status != 500, body
    return echo().calls > before


def _binary(data):
    _http("/v2/models/int32/infer", data, inference_header_content_length=0)
    return _http("/v2/models/string/infer", data, inference_header_content_length=len(_BINARY))


def _grpc(name, data):
    (method,) = (each for path, each in echo().methods.items() if path.endswith(f"/{name}"))
    before = echo().calls
    with suppress(TagserveError):
        echo().run(method.answer(protos.parse(method.takes, data), Call(None, None, len(data))))
    return echo().calls > before


def _tcp(data):
    statuses = [status for _, status, _ in all_replies(io.BytesIO(echo().frames(data)))]
    assert 500 not in statuses
    return statuses.count(200) == 2


def _long_lists(data):
    """Whatever is accepted must be what the standard library and NumPy make of it."""
    text = b'{"a":' + b"[" + b" " * 600 + data + b"}"
    try:
        got = to_array(read_object(text, Limits())["a"], np.dtype("float64"))
    except TagserveError:
        return False
    expected = json.JSONDecoder().raw_decode(text.decode("utf-8", "surrogateescape"))[0]["a"]
    np.testing.assert_array_equal(got, np.array(expected, float), strict=True)
    return True


def _refusable(parse, data):
    with suppress(TagserveError):
        parse(data)
        return True


def _config(data):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        return _refusable(read_config_file, file.name)


def _in_a_folder(parse, name, data):
    with tempfile.TemporaryDirectory() as folder, suppress(TagserveError):
        (path := Path(folder, name)).write_bytes(data)
        Path(folder, "w.bin").write_bytes(bytes(64))
        parse(path)
        return True


def _zip():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/names_en.txt", "cat")
        archive.writestr("names_en.txt", "dog")
    return buffer.getvalue()


def _tar():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a/b"))
    return buffer.getvalue()


def _predict(tag, **tensor):
    name = "x_bytes" if tag == "string" else "x"
    tensor["tensor_shape"] = {"dim": [{"size": 2}, {"size": 1}]}
    return protos.tf_serving.PredictRequest(
        model_spec={"name": tag, "version": {"value": 1}}, inputs={name: tensor}, output_filter=[name]
    ).SerializeToString()


def _infer(tag, datatype, raw=(), **contents):
    tensor = {"name": "x", "datatype": datatype, "shape": [2], "contents": contents}
    outputs = [{"name": "x", "parameters": {"classification": {"int64_param": 2}}}]
    return protos.open_inference.InferRequest(
        model_name=tag, inputs=[tensor], outputs=outputs, raw_input_contents=raw
    ).SerializeToString()


def _texts(*texts):
    return [text.encode() for text in texts]


def _code(name, data):
    """What is found must also survive the way to the process that prepares the model."""
    hints = Hints(findings=find([(name, data)], ("model",)))
    return (
        hints.findings
        and Hints.model_validate_json(hints.without_places())
        and decide_scale([], hints.findings, Behaviour())
    )


_EXAMPLES = {"example_list_with_context": {"examples": [b"\n\0"], "context": b"\n\0"}}
_TASK = {"model_spec": {"name": "string"}, "method_name": "tensorflow/serving/regress"}
logging.getLogger("python_multipart").setLevel(logging.CRITICAL)

PARSERS = {
    "long lists": (_long_lists, _texts("[1,2.5],[-3e2,NaN]]", "[[]],[[]]]", "1,2,3]", _LONG[1:])),
    "native": (
        partial(_http, "/predict/float32"),
        [*_texts('{"images":["/9j/",1],"top_k":2,"raw":true}'), npz.write_npy(np.ones((2, 2)))],
    ),
    "native strings": (partial(_http, "/predict/string"), [npz.write_npz({"x_bytes": np.array([b"a", b""], object)})]),
    "multipart": (partial(_http, "/predict/float32", content_type="multipart/form-data; boundary=b"), [_FORM]),
    "gzip": (partial(_http, "/predict/float32", content_encoding="gzip"), [gzip.compress(b"\xff\xd8\xff" * 9) * 2]),
    "predict JSON": (
        partial(_http, "/v1/models/float32:predict"),
        _texts('{"instances":[{"x":[1,NaN]},{"x":[3,4e9]}],"signature_name":""}', '{"inputs":{"x":[{"b64":"/9j/"}]}}', '{"instances":' + _LONG + "}"),
    ),
    "integer JSON": (partial(_http, "/v1/models/uint8:predict"), _texts('{"inputs":[[1,255]]}', '{"inputs":' + _LONG + "}")),
    "string JSON": (partial(_http, "/v1/models/string:predict"), _texts('{"instances":[["\\u00e9"],[{"b64":"AAE="}]]}')),
    "examples JSON": (
        partial(_http, "/v1/models/string:classify"),
        _texts('{"context":{"c":[1,true]},"examples":[{"x":2.0,"s":["a",{"b64":"AA=="}],"e":[]}]}'),
    ),
    "infer JSON": (
        partial(_http, "/v2/models/float32/infer"),
        _texts('{"id":"a","parameters":{"timeout":900000,"binary_data_output":true},"inputs":[{"name":"x","datatype":"FP32","shape":[1,2],"data":[[1,2]]}],"outputs":[{"name":"x","parameters":{"classification":2,"binary_data":false}}]}'),
    ),
    "infer bytes": (_binary, [_BINARY + b"\1\0\0\0a\2\0\0\0bc"]),
    "Predict": (
        partial(_grpc, "Predict"),
        [_predict("float32", dtype=1, tensor_content=bytes(8)), _predict("float16", dtype=19, half_val=[9]), _predict("uint8", dtype=4, int_val=[1, 2, 3]), _predict("string", dtype=7, string_val=[b"a"])],
    ),
    "MultiInference": (partial(_grpc, "MultiInference"), [protos.tf_serving.MultiInferenceRequest(tasks=[_TASK], input=_EXAMPLES).SerializeToString()]),
    "ModelInfer": (partial(_grpc, "ModelInfer"), [_infer("float32", "FP32", [bytes(8)]), _infer("int8", "INT8", int_contents=[1, -2])]),
    "frames": (_tcp, [frame(1, "", b"key") + frame(2, "float32?top_k=1", b"abc") + frame(3, "none", b"d")]),
    "model config": (
        _config,
        _texts('model_config_list { config { name: "a" base_path: "/m/a" model_version_policy { specific { versions: 1 } } version_labels { key: "s" value: 1 } } }'),
    ),
    "settings": (
        partial(_refusable, lambda data: read_settings(data, "m.yaml")),
        _texts("image: {size: [8, 8], mean: 0.5}\noutput:\n  labels: [no, 'a']\ngraph: {constants: {a: [1]}}\nversions: {serve: latest 2, traffic: {1: 9}}"),
    ),
    "archives": (partial(_in_a_folder, lambda path: unpack(path, path.with_name("out")), "m.zip"), [_zip(), _tar()]),
    "TF.js": (
        partial(_in_a_folder, read_model, "m.json"),
        _texts('{"modelTopology":{},"weightsManifest":[{"paths":["w.bin"],"weights":[{"name":"a","shape":[2,1],"dtype":"float32","quantization":{"dtype":"uint8","min":-1,"scale":0.5}}]}]}'),
    ),
    "TFLite metadata": (partial(_refusable, lambda data: read_metadata(data, _zip())), [tflite_metadata(1, 2)]),
    "bytecode": (lambda data: read_arithmetic(base64.b64encode(data).decode()), list(map(base64.b64decode, STORED.values()))),
    "Python": (partial(_code, "train.py"), _texts(*SCRIPTS)),
    "notebook": (partial(_code, "train.ipynb"), _texts(notebook("%time x = 1", (SCRIPTS[0], "['a', 'b']"), "print 'a'"))),
    "Triton config": (read_triton_config, _texts('version_policy { latest { num_versions: 2 } } # a\noutput [{ label_filename: "l" }]')),
    "alphabet": (partial(_refusable, lambda data: read_alphabet(data, "vocab.txt")), _texts("[UNK]\na\n \n")),
    "other inputs": (
        partial(_http, "/predict/aged"),
        _texts('{"images":["/9j/","/9j/"],"age":[[1],[2.5]]}', '{"images":["/9j/"],"age":"[1]"}'),
    ),
    "labels": (partial(_refusable, lambda data: read_labels(data, "labels.txt", Classes(2))), _texts(",name,id\n0,cat,1.0\n1,\"a\nb\",0\n", "0 cat\r\n1 dog\r\n", '{"0": ["n1", "cat"], "1": ["n2", "dog"]}', '{"cat": 0}', "item { id: 1 name: 'a' }")),
}  # fmt: skip
