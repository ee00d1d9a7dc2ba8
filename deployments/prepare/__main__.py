"""The process that prepares one model: a crash or a leak here harms no server."""

import json
import os
import sys
from pathlib import Path

from deployments.contract.errors import TagserveError
from deployments.contract.settings import Settings
from deployments.engines.selection import select_engine
from deployments.machine.devices import Device
from deployments.machine.libraries import first_line
from deployments.machine.lifeline import on_parent_exit
from deployments.machine.signals import unshield_children
from deployments.prepare.build import build_snapshot
from deployments.snapshots.cache import Cache, publish
from deployments.snapshots.snapshot import Snapshot, write_choice


def main(scratch: Path, snapshot: Snapshot, device: Device) -> None:
    """Builds the snapshot if `scratch` holds a model's files, and then selects its engine."""
    on_parent_exit(lambda: os._exit(1))
    unshield_children()
    os.nice(5)  # serving comes first, but a rollout must still get somewhere under full load
    device.hide_other_cards()
    try:
        if (scratch / "settings.json").exists():
            settings = Settings.model_validate_json((scratch / "settings.json").read_bytes())
            publish(build_snapshot(scratch, settings, scratch / "snapshot").folder, snapshot.folder)
        (built := scratch / "engine").mkdir()
        choice = select_engine(snapshot, device, built, crashed=(scratch / "crashed").exists())
        if "can't run it" in choice.reason:  # a choice is cached, so a full disk must not have caused it
            Cache(snapshot.folder.parents[1]).rule_out(choice.reason, snapshot.manifest.weight_bytes)
        write_choice(built, choice)
        publish(built, snapshot.engine_folder(device))
    except Exception as error:
        unforeseen = f"Preparing the model failed with {type(error).__name__}: {first_line(error)}"
        problem = error.message if isinstance(error, TagserveError) else unforeseen
        (scratch / "problem.txt").write_text(problem, "utf-8")
        raise
    os._exit(0)  # TensorFlow takes a second to tear down what nobody needs any more


if __name__ == "__main__":
    main(Path(sys.argv[1]), Snapshot(Path(sys.argv[2])), Device(**json.loads(sys.argv[3])))
