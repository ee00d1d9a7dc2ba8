"""TensorFlow Serving's warm-up file."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from deployments.model.runner import Runner
from tests.support import models
from tests.support.inprocess import Loaded, refusal


def predict(**inputs):
    tensors = {name: tf.make_tensor_proto(np.float32(value)) for name, value in inputs.items()}
    return PredictionLog(predict_log={"request": {"inputs": tensors}})


def regress(**features):
    example = {
        "features": {"feature": {name: {"float_list": {"value": [each]}} for name, each in features.items()}}
    }
    request = {
        "model_spec": {"signature_name": "regress"},
        "input": {"example_list": {"examples": [example]}},
    }
    return PredictionLog(regress_log={"request": request})


def with_warmup(folder, *logs):
    path = models.plain_tensors(folder) / "assets.extra/tf_serving_warmup_requests"
    path.parent.mkdir()
    with tf.io.TFRecordWriter(str(path)) as writer:
        for log in logs:
            writer.write(log.SerializeToString())
    return path


def test_each_request_is_run_before_the_model_is_ready(tmp_path, monkeypatch):
    with_warmup(tmp_path, predict(x=[[1], [2]]), regress(x=5))
    answers, answer = [], Runner.answer
    monkeypatch.setattr(Runner, "answer", lambda self, item: answers.append(answer(self, item)))
    Loaded(tmp_path)
    outputs = [next(iter(each.predictions[0]["outputs"].values())).tolist() for each in answers]
    assert outputs == [[[2.5], [3]], [[5]]]


@pytest.mark.parametrize(
    ("second", "cut", "says"),
    [
        (predict(z=1), 0, "record 2: The model takes 'x'"),
        (regress(z=1), 0, "Request 2 of its warm-up file fails"),
        (predict(x=1), 3, "record 2: It is damaged"),
    ],
)
def test_a_damaged_file_or_a_failing_request_fails_the_load(tmp_path, second, cut, says):
    path = with_warmup(tmp_path, predict(x=[[1]]), second)
    path.write_bytes(path.read_bytes()[: -cut or None])
    assert says in refusal(tmp_path)
