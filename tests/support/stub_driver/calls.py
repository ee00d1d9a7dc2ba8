"""Makes calls on the stub driver as a replica does, and prints as JSON how each ended."""

import json
import sys
from pathlib import Path

import numpy as np
from tensorflow.core.protobuf.config_pb2 import RunMetadata, RunOptions

from deployments.engines import find_engine
from deployments.engines.tensorflow.executor import TensorFlowExecutor
from deployments.machine.devices import Device
from deployments.model.outcomes import as_outcome
from deployments.snapshots.snapshot import Snapshot

DEVICE = Device(1, "0", memory_limit_mb=128)


def load(folder, precision="full"):
    snapshot = Snapshot(Path(folder))
    return TensorFlowExecutor(snapshot.model_folder, snapshot.manifest, DEVICE, False, precision)


def failure(executor, *shape):
    try:
        executor.run("serving_default", {"x": np.zeros(shape, np.float32)})
    except Exception as error:
        return {"code": as_outcome(error).code, "text": str(error)}
    return None


def types_on_the_card(executor):
    """Returns the type in which each kind of op computes, once TensorFlow has optimised the graph."""
    session, signature = executor._wide._session, executor._endpoints["serving_default"].signature
    (names,) = executor._placeholders.values()
    feeds = dict(zip(names, (np.zeros((0, 8, 8, 3), "f"), np.zeros((0, 0, 0, 0), "B")), strict=True))
    found, options = RunMetadata(), RunOptions(output_partition_graphs=True)
    session.run(signature.outputs["y"].graph_name, feeds, options, found)
    nodes = (node for graph in found.partition_graphs for node in graph.node if "GPU" in node.device)
    return {node.op: node.attr["T"].type for node in nodes}


if __name__ == "__main__":
    assert find_engine("tensorflow").claim(DEVICE) is None
    halves, network = load(sys.argv[1]), load(sys.argv[2])
    ended = {
        "fits": failure(halves, 1, 8, 8, 3),
        "wrong shape": failure(halves, 1, 9, 8, 3),
        "too large": failure(halves, 1, 2000, 2000, 3),
        "libraries": failure(network, 1, 8, 8, 3),
        "peaks": [halves.peak_bytes(), halves.peak_bytes()],
        "types": types_on_the_card(load(sys.argv[2], "reduced")),
    }
    print(json.dumps(ended))
