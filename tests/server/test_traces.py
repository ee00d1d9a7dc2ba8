"""A caller's trace goes on in the server, and reaches a collector."""

import os
import subprocess
import sys
from itertools import pairwise

import grpc
import pytest
from tensorflow import make_tensor_proto
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from serve_app.launch.cluster import free_port
from tests.support import pipelines
from tests.support.images import encoded, png
from tests.support.servers import wait_until

PARENT = "00f067aa0ba902b7"
STAGES = ["read", "queue", "decode", "engine"]
ONE_REQUEST = """
import sys, time
from deployments.monitoring.monitor import Monitor
from deployments.monitoring.tracing import Tracing
monitor = Monitor(None, Tracing.from_environment().start())
trace = monitor.begin("http", "POST /predict/m")
trace.tag = "m"
monitor.end(trace)
monitor.flush()
print(any(name.startswith("opentelemetry") for name in sys.modules))
"""


def new_trace(sampled="01"):
    return (trace_id := os.urandom(16).hex()), {"traceparent": f"00-{trace_id}-{PARENT}-{sampled}"}


def milliseconds(span):
    return (span.end_time_unix_nano - span.start_time_unix_nano) / 1e6


def test_a_trace_goes_on_over_http_with_a_span_for_each_stage_and_step(zoo, collector):
    unsampled, headers = new_trace("00")
    zoo.client["shapes"].predict(png(0), headers=headers)
    trace_id, headers = new_trace()
    answer = zoo.client["page"].predict(encoded(pipelines.draw_page(3)[0]), headers=headers)
    spans = wait_until(lambda: collector.trace(trace_id))
    steps = ["step 1: model lines", "step 2: crop", "step 3: model letters"]
    assert spans.keys() == {"predict page", *STAGES, *steps} and collector.services == {"tagserve"}
    request = spans["predict page"]
    assert request.parent_span_id.hex() == PARENT and not collector.trace(unsampled)
    facts = {each.key: each.value.string_value or each.value.int_value for each in request.attributes}
    assert (facts["tagserve.request_id"], facts["tagserve.version"]) == (answer.request_id, 1)
    for parent, names in ((request, STAGES), (spans["engine"], steps)):
        children = [spans[name] for name in names]
        assert {each.parent_span_id for each in children} == {parent.span_id}
        assert all(one.end_time_unix_nano == two.start_time_unix_nano for one, two in pairwise(children))
        assert children[-1].end_time_unix_nano <= parent.end_time_unix_nano
    for name, key in zip([*STAGES, *steps], [*STAGES, "step1", "step2", "step3"], strict=True):
        assert milliseconds(spans[name]) == pytest.approx(answer.timing[key], abs=0.01)


def test_a_trace_goes_on_over_grpc(zoo, collector):
    trace_id, headers = new_trace()
    request = predict_pb2.PredictRequest(
        model_spec={"name": "page"}, inputs={"image": make_tensor_proto([png(0)])}
    )
    with grpc.insecure_channel(zoo.grpc) as channel:
        prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, 60, headers.items())
    spans = wait_until(lambda: collector.trace(trace_id))
    assert spans["predict page"].parent_span_id.hex() == PARENT and "engine" in spans


def test_a_failure_of_the_server_s_is_marked_and_a_bad_header_harms_nothing(zoo, collector):
    assert zoo.client["shapes"].predict(png(0), headers={"traceparent": "00-junk", "tracestate": "=="}).label
    for tag, is_error in (("broken", True), ("nope", False)):
        trace_id, headers = new_trace()
        zoo.http.post(f"/predict/{tag}", content=png(0), headers=headers)
        (span,) = wait_until(lambda: collector.trace(trace_id)).values()  # noqa: B023
        assert (span.status.code == span.status.STATUS_CODE_ERROR) == is_error


def test_requests_are_answered_while_the_collector_hangs(zoo, collector):
    calls, (trace_id, headers) = collector.calls, new_trace()
    collector.answers.clear()
    try:
        wait_until(lambda: zoo.client["shapes"].predict(png(0), headers=headers) and collector.calls > calls)
        assert all(zoo.client["shapes"].predict(png(seed), headers=headers).label for seed in range(20))
        assert not collector.trace(trace_id)
    finally:
        collector.answers.set()


def test_the_variables_choose_the_protocol_and_without_them_nothing_is_loaded(collector):
    def loads_it(**variables):
        ran = subprocess.check_output(
            [sys.executable, "-c", ONE_REQUEST], env=os.environ | variables, timeout=60
        )
        return ran.strip() == b"True"

    def sent():
        return sum(span.name == "predict m" for span in collector.spans)

    endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
    assert not loads_it() and not loads_it(**endpoint, OTEL_TRACES_EXPORTER="none")
    assert loads_it(**endpoint, OTEL_SDK_DISABLED="true") and sent() == 0
    assert loads_it(OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=collector.grpc_url, OTEL_EXPORTER_OTLP_PROTOCOL="grpc")
    assert wait_until(sent) == 1


def test_a_dead_collector_is_named_in_the_log():
    dead = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "0.1",
    }
    ran = subprocess.run(
        [sys.executable, "-c", ONE_REQUEST], env=os.environ | dead, capture_output=True, timeout=60
    )
    assert ran.returncode == 0 and b"collector takes no spans" in ran.stderr
