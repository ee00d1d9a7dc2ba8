"""Converts a snapshot to OpenVINO and races it against TensorFlow on this CPU."""

import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from deployments.contract.manifest import Manifest
from deployments.contract.settings import Settings
from deployments.contract.signature import Tensors
from deployments.contract.tensors import join_rows
from deployments.model.cores import CoreShare
from deployments.model.devices import Device
from deployments.model.engines import Engine
from deployments.model.engines.compare import FULL_TOLERANCE, REDUCED_TOLERANCE, difference
from deployments.model.engines.tensorflow_engine import TensorFlowEngine
from deployments.model.libraries import first_line
from deployments.model.loaders.meta_graph import read_meta_graph, write_meta_graph
from deployments.model.snapshot import Choice, Snapshot

# Timings are noisy and OpenVINO starts far sooner, so it must lose clearly to lose.
_CLEARLY_SLOWER = 1.5
_NOISE_SECONDS = 0.0005


def run_trial(snapshot: Snapshot, folder: Path) -> Choice:
    """Leaves OpenVINO's files in `folder` when it wins."""
    manifest, settings = snapshot.manifest, snapshot.settings
    if settings.engine in ("tensorflow", "xla"):
        return Choice(engine=settings.engine, reason="the settings name it")
    if why := manifest.why_unverifiable:
        return Choice(engine="tensorflow", reason=f"OpenVINO was not tried: {why}")
    if settings.engine == "auto" and not any(each.recipe for each in manifest.endpoints.values()):
        reason = (
            "it takes no images, and only TensorFlow runs tensors of shapes that a model does not declare"
        )
        return Choice(engine="tensorflow", reason=reason)
    try:
        choice = _race(snapshot, settings, folder)
    except Exception as error:  # any failure of the converter only means falling back
        choice = Choice(engine="tensorflow", reason=f"OpenVINO can't run it: {first_line(error, 200)}")
    if choice.engine != "openvino":
        shutil.rmtree(folder)
        folder.mkdir()
    return choice


def _race(snapshot: Snapshot, settings: Settings, folder: Path) -> Choice:
    from deployments.model.engines import openvino_engine as vino
    from deployments.model.engines import rewrites

    manifest, device = snapshot.manifest, Device.cpu()
    for name in manifest.endpoints:
        model = _convert(vino.ov, snapshot.graph_folder, manifest, name)
        rewrites.fold_pool_padding(model)
        vino.ov.save_model(model, vino.model_file(folder, manifest, name), compress_to_fp16=False)
    reduced = settings.precision == "reduced" and vino.has_bfloat16()
    tolerance = REDUCED_TOLERANCE if reduced else FULL_TOLERANCE

    def opened(choice: Choice) -> tuple[Engine, str | None]:
        """With how its answers differ from TensorFlow's."""
        engine = vino.OpenVinoEngine(folder, manifest, CoreShare(device.cores), choice)
        return engine, _disagreement(engine, snapshot, tolerance)

    name = manifest.default_signature
    inputs = next(probe.inputs for probe in snapshot.probes() if probe.signature == name)
    choice = Choice(engine="openvino", reason="", reduced=reduced)
    engine, how = opened(choice)
    (ours,) = _best_seconds([engine], name, inputs, seconds=0.3)
    choice = choice.model_copy(update={"row_seconds": ours})
    if not how and ours < vino.WORTH_A_CALL_SECONDS:  # several rows will share a call, in another graph
        engine, how = opened(choice)
    if how:
        return Choice(engine="tensorflow", reason=f"OpenVINO's answers differ: {how}")
    batchable = manifest.default.signature.batchable
    load = join_rows([inputs] * device.cores) if batchable else inputs
    ours, theirs = _best_seconds(
        [engine, TensorFlowEngine(snapshot.tensorflow_folder, manifest, device)], name, load
    )
    times = f"{ours * 1000:.1f} ms a call against TensorFlow's {theirs * 1000:.1f}"
    if settings.engine == "auto" and ours > theirs * _CLEARLY_SLOWER + _NOISE_SECONDS:
        return Choice(engine="tensorflow", reason=f"OpenVINO is slower: {times}")

    reason = f"it gives TensorFlow's answers in {times}"
    if settings.precision == "reduced" and not reduced:
        reason += "; this CPU has no bfloat16, so precision stays full"
    if not reduced:
        try:
            if saved := _saved_by_winograd(folder, snapshot, choice, engine, load):
                choice = choice.model_copy(update={"winograd": True})
                reason += f"; Winograd convolutions save {saved:.0%} more"
        except Exception as error:  # OpenVINO's own convolutions still serve
            reason += f"; Winograd convolutions can't run here: {first_line(error, 200)}"
    return choice.model_copy(update={"reason": reason})


def _saved_by_winograd(
    folder: Path, snapshot: Snapshot, choice: Choice, plain: Engine, load: Tensors
) -> float:
    """The part of the time under load; 0 unless the answers hold."""
    from deployments.model.engines import openvino_engine as vino
    from deployments.model.engines.winograd.rewrite import suits_winograd

    manifest, name = snapshot.manifest, snapshot.manifest.default_signature
    path = vino.model_file(folder, manifest, name)
    if choice.row_seconds < vino.WORTH_A_CALL_SECONDS or not suits_winograd(
        vino.read_model(path, manifest.default.signature.batchable)
    ):
        return 0
    choice = choice.model_copy(update={"winograd": True})
    engine = vino.OpenVinoEngine(folder, manifest, CoreShare(plain.share.cores), choice)
    with engine.share.computing(engine.share.cores):  # a lone row may not be given to them
        if _disagreement(engine, snapshot, FULL_TOLERANCE):
            return 0
    before, after = _best_seconds([plain, engine], name, load)
    return max(0, 1 - after / before)


def _disagreement(engine: Engine, snapshot: Snapshot, tolerance: float) -> str | None:
    """How its answers differ from TensorFlow's."""
    each = (difference(engine.run(p.signature, p.inputs), p.outputs, tolerance) for p in snapshot.probes())
    return next(filter(None, each), None)


def _convert(ov: Any, graph_folder: Path, manifest: Manifest, name: str) -> Any:
    """The signature as an OpenVINO model, with its inputs and outputs in the order of their names."""
    signature = manifest.endpoints[name].signature
    meta = read_meta_graph(graph_folder)
    with tempfile.TemporaryDirectory() as scratch:
        if (graph_folder / "variables").exists():
            # OpenVINO converts only the default signature.
            chosen = meta.signature_def[name].SerializeToString()
            meta.signature_def.clear()
            meta.signature_def["serving_default"].ParseFromString(chosen)
            write_meta_graph(meta, Path(scratch))
            Path(scratch, "variables").symlink_to(graph_folder / "variables")
            model = ov.convert_model(scratch)
        else:
            frozen = Path(scratch, "graph.pb")
            frozen.write_bytes(meta.graph_def.SerializeToString())
            inputs = [(spec.graph_name, _shape(ov, spec.shape)) for spec in signature.inputs.values()]
            outputs = [spec.graph_name for spec in signature.outputs.values()]
            model = ov.convert_model(frozen, input=inputs, output=outputs)

    def in_order(ports: Any, specs: dict[str, Any]) -> list[Any]:
        return [
            next(port.get_node() for port in ports if {key, spec.graph_name} & port.get_names())
            for key, spec in sorted(specs.items())
        ]

    results = [
        next(result for result in model.get_results() if result.get_name() == node.get_name())
        for node in in_order(model.outputs, signature.outputs)
    ]
    parameters = [
        next(each for each in model.get_parameters() if each.get_name() == node.get_name())
        for node in in_order(model.inputs, signature.inputs)
    ]
    return ov.Model(results, parameters, name)


def _shape(ov: Any, shape: tuple[int | None, ...] | None) -> Any:
    if shape is None:
        return ov.PartialShape.dynamic()
    return ov.PartialShape([-1 if side is None else side for side in shape])


def _best_seconds(
    engines: list[Engine], signature: str, inputs: Tensors, seconds: float = 1.5
) -> list[float]:
    """The best of several calls in turns, which is the figure that other work disturbs least."""

    def timed(engine: Engine) -> float:
        start = time.perf_counter()
        engine.run(signature, inputs)
        return time.perf_counter() - start

    rounds: list[list[float]] = []
    while len(rounds) < 3 or (len(rounds) < 30 and sum(map(sum, rounds[1:])) < seconds):
        rounds.append(list(map(timed, engines)))
    return [min(times) for times in zip(*rounds, strict=True)]
