"""The process that prepares one model: a crash or a leak here harms no server."""

import os
import sys
from pathlib import Path

from deployments.contract.errors import TagserveError
from deployments.contract.settings import Settings
from deployments.lifeline import on_parent_exit
from deployments.model.cache import publish
from deployments.model.libraries import first_line
from deployments.model.snapshot import Snapshot, write_choice


def main(scratch: Path, snapshot: Snapshot) -> None:
    """`scratch` holds the model's files, unless only the engine is still to be chosen."""
    on_parent_exit(lambda: os._exit(1))
    os.nice(5)  # serving comes first, but a rollout must still get somewhere under full load
    try:
        from deployments.model.engines.trial import run_trial
        from deployments.model.prepare.build import build_snapshot

        if (scratch / "settings.json").exists():
            settings = Settings.model_validate_json((scratch / "settings.json").read_bytes())
            publish(build_snapshot(scratch, settings, scratch / "snapshot").folder, snapshot.folder)
        engine = scratch / "engine"
        engine.mkdir()
        write_choice(engine, run_trial(snapshot, engine))
        publish(engine, snapshot.engine_folder)
    except Exception as error:
        unforeseen = f"Preparing the model failed with {type(error).__name__}: {first_line(error)}"
        problem = error.message if isinstance(error, TagserveError) else unforeseen
        (scratch / "problem.txt").write_text(problem, "utf-8")
        raise
    os._exit(0)  # TensorFlow takes a second to tear down what nobody needs any more


if __name__ == "__main__":
    main(Path(sys.argv[1]), Snapshot(Path(sys.argv[2])))
