"""Opens the outputs that a command line asks for, if they suit the model's kind of answer."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from deployments.contract.errors import TagserveError, listing
from deployments.contract.signature import TensorSpec
from serve_app.bulk.arrays import ArrayOutput
from serve_app.bulk.digests import CheckingDigests
from serve_app.bulk.drawing import DRAWN_KINDS, Drawings
from serve_app.bulk.formats import Columns, Csv, JsonLines
from serve_app.bulk.ledger import Ledger, OutputFile, Run, refuse_existing
from serve_app.bulk.pictures import PictureOutput, refuse_folder


def refuse_early(path: Path | None, form: str, drawn: Path | None, root: Path, run: Run) -> None:
    """Raises for whatever can be found wrong with the outputs before the wait for a model."""
    may_exist = run.resume or run.overwrite
    if form == "parquet" and not find_spec("pyarrow"):
        raise TagserveError("bad_request", "Parquet needs the `parquet` extra: pip install '.[parquet]'.")
    if drawn:
        refuse_folder(drawn, may_exist, filter(None, (root, path)))
    if path and form == "png":
        refuse_folder(path, may_exist, filter(None, (root, drawn)))
    elif path and not path.parent.is_dir():
        message = f"{path} can't be written: there is no folder {path.parent}."
        raise TagserveError("bad_request", f"{message} Make it, or name another.")
    elif path and form in ("npy", "parquet") and path.exists() and not path.is_file():
        raise TagserveError("bad_request", f"--format {form} can't go to a pipe or a device. Name a file.")
    if path and not may_exist:
        refuse_existing(path)


def resumes_tensors(path: Path | None, form: str, run: Run) -> bool:
    """Whether the run resumes a Parquet file of tensors, which stays so even if the kind is now known."""
    if not (path and form == "parquet" and run.resume):
        return False
    from serve_app.bulk.parquet import holds_tensors

    return holds_tensors(path)


def open_outputs(
    path: Path | None,
    form: str,
    drawn: Path | None,
    root: Path,
    about: dict[str, Any],
    options: dict[str, Any],
    run: Run,
) -> list[OutputFile]:
    """Opens the outputs for the version `about`. CSV and JSON Lines with no `path` go to standard output."""
    kind = "raw" if options["raw"] else about["output"]["kind"]
    if drawn and kind not in DRAWN_KINDS:
        message = f"--draw shows {listing(DRAWN_KINDS)}, but these answers are of the kind `{kind}`."
        raise TagserveError("bad_request", f"{message} Leave it out, or set `output.kind` in the settings.")
    if form == "png" and kind not in ("mask", "image"):
        message = f"A folder of PNGs is for masks and images, but these answers are of the kind `{kind}`."
        raise TagserveError("bad_request", f"{message} Name a file, or use --draw.")
    gives_tensors = options["raw"] or (kind == "raw" and "steps" not in about)
    specs = about["signatures"][about["signature"]]["outputs"] if gives_tensors else {}
    tensors = {name: TensorSpec(graph_name=name, **spec) for name, spec in specs.items()}

    columns = kind, options["top_k"], run.has_frames
    outputs: list[OutputFile] = []
    if path and form == "npy":
        outputs.append(ArrayOutput(path, tensors, run))
    elif path and form == "png":
        outputs.append(PictureOutput(path, root, run))
    elif path and form == "parquet":
        from serve_app.bulk.parquet import ParquetOutput

        outputs.append(ParquetOutput(path, Columns(*columns), tensors, run))
    elif form in ("csv", "jsonl"):
        outputs.append(Ledger(path, JsonLines(run.tag) if form == "jsonl" else Csv(run.tag, *columns), run))
    if gives_tensors and path and (path.is_file() or not path.exists()):
        outputs = [CheckingDigests(each, path.resolve()) for each in outputs]
    return [*outputs, Drawings(drawn, root, run)] if drawn else outputs
