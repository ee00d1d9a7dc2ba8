"""Writes the demo's models folder. A model that is already there is left alone."""

import logging
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from deployments.machine.libraries import first_line, quietly, tensorflow


def write_digits(folder: Path) -> None:
    from serve_app.demo import digits

    print("Training `digits`, a small CNN.", flush=True)
    digits.train_digits().save(folder / "model.keras")
    digits.draw_digit(7, np.random.default_rng(1)).save(folder / "seven.png")
    (folder / "model.yaml").write_text(digits.SETTINGS)


def write_ink(folder: Path) -> None:
    from serve_app.demo import numbers

    numbers.build_ink().save(folder / "model.keras")
    (folder / "model.yaml").write_text(numbers.INK_SETTINGS)


def write_numbers(folder: Path) -> None:
    from serve_app.demo import numbers

    numbers.draw_page(["31415", "92653"]).save(folder / "page.png")
    (folder / "model.yaml").write_text(numbers.STEPS)


def write_animals(folder: Path) -> None:
    from serve_app.demo import resnet

    print(f"Building `animals`, a ResNet-18, from the weights of {resnet.RESNET_18}.", flush=True)
    try:
        labels, weights = resnet.download_labels(), resnet.download_weights()
    except Exception as error:  # the hub's client and its HTTP library share no base class
        raise ConnectionError(first_line(error, 160)) from error
    resnet.build_resnet(weights).save(folder / "model.keras")
    (folder / "labels.txt").write_text("\n".join(labels) + "\n", "utf-8")
    (folder / "model.yaml").write_text(resnet.SETTINGS)


def _write(folder: Path, write: Callable[[Path], None]) -> None:
    if folder.exists():
        return
    with quietly():
        tensorflow()
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        (draft := Path(scratch, folder.name)).mkdir()
        write(draft)
        draft.rename(folder)


def main(folder: Path) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    logging.disable(logging.WARNING)
    for tag, write in (("digits", write_digits), ("ink", write_ink), ("numbers", write_numbers)):
        _write(folder / tag, write)
    try:
        _write(folder / "animals", write_animals)
    except ConnectionError as error:
        print(f"`animals` is missing, because huggingface.co could not be reached: {error}")
        print("Run the demo again when this machine is online.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
