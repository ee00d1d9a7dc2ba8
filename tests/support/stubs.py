"""TensorFlow Serving's own client library, with less typing."""

import grpc
import pytest
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_serving.apis import (
    classification_pb2,
    inference_pb2,
    model_management_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
    regression_pb2,
)


class Stubs:
    def __init__(self, address, certificate=None, **call_options):
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        if certificate:
            self.channel = grpc.secure_channel(
                address, grpc.ssl_channel_credentials(certificate.read_bytes()), options
            )
        else:
            self.channel = grpc.insecure_channel(address, options)
        self.predictions = prediction_service_pb2_grpc.PredictionServiceStub(self.channel)
        self.models = model_service_pb2_grpc.ModelServiceStub(self.channel)
        self.options = {"timeout": 120} | call_options

    def predict(self, tag, signature="", wanted=(), **inputs):
        tensors = {
            name: each if isinstance(each, TensorProto) else tf.make_tensor_proto(each)
            for name, each in inputs.items()
        }
        request = predict_pb2.PredictRequest(
            model_spec=_spec(tag, signature), inputs=tensors, output_filter=wanted
        )
        return self.predictions.Predict(request, **self.options)

    def classify(self, tag, given, signature):
        request = classification_pb2.ClassificationRequest(model_spec=_spec(tag, signature), input=given)
        return self.predictions.Classify(request, **self.options)

    def regress(self, tag, given, signature):
        request = regression_pb2.RegressionRequest(model_spec=_spec(tag, signature), input=given)
        return self.predictions.Regress(request, **self.options)

    def multi_inference(self, tag, given, **signatures):
        tasks = [
            {"model_spec": _spec(tag, name), "method_name": f"tensorflow/serving/{method}"}
            for method, name in signatures.items()
        ]
        return self.predictions.MultiInference(
            inference_pb2.MultiInferenceRequest(tasks=tasks, input=given), **self.options
        ).results

    def reload(self, *configs):
        request = model_management_pb2.ReloadConfigRequest(config={"model_config_list": {"config": configs}})
        return self.models.HandleReloadConfigRequest(request, **self.options)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.channel.close()


def _spec(tag, signature):
    return {"name": tag, "signature_name": signature}


def examples(rows, context=None):
    def example(row):
        features = {
            name: {"float_list" if isinstance(each, float) else "int64_list": {"value": [each]}}
            for name, each in row.items()
        }
        return {"features": {"feature": features}}

    listed = {"examples": list(map(example, rows))}
    return (
        {"example_list_with_context": listed | {"context": example(context)}}
        if context
        else {"example_list": listed}
    )


def refused(call, code):
    """The error's text."""
    with pytest.raises(grpc.RpcError) as caught:
        call()
    assert caught.value.code().name == code, caught.value.details()
    return caught.value.details()
