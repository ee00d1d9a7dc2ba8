"""`tagserve predict`"""

import os
import signal
import sys
import warnings
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from deployments.contract.errors import MAY_PASS, TagserveError, listing
from deployments.contract.states import FAILED
from serve_app.cli import flags
from serve_app.cli.terminal import printable, say, warn

if TYPE_CHECKING:
    from serve_app.bulk.ledger import OutputFile, Run, Seen
    from serve_app.bulk.stream import Answered

_SOME_FAILED = 3
_INTERRUPTED = 130
_SUFFIXES = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".npy": "npy", ".parquet": "parquet"}


@click.command("predict")
@click.argument("tag")
@click.argument("paths", nargs=-1, required=True)
@click.option(
    "-o", "--output", type=click.Path(), help="A .csv, .jsonl, .npy or .parquet file, or a folder/ for PNGs."
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "csv", "jsonl", "npy", "parquet", "png"]),
    help="[default: by the file's name; a table on a terminal, else CSV]",
)
@click.option(
    "--draw",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="For the photos and videos with their answers drawn on.",
)
@click.option(
    "--fps",
    type=click.FloatRange(0, 1000, min_open=True),
    help="Frames to take from each second of a video, also of those in folders.  [default: all]",
)
@click.option("--live/--no-live", default=None, help="Whether a URL is a stream.  [default: by its name]")
@click.option("--resume", is_flag=True, help="Go on with the output, and skip what it has.")
@click.option("--overwrite", is_flag=True, help="Replace the output.")
@click.option("--top-k", type=click.IntRange(1), help="Classes per image.  [default: 5; 1 in a table]")
@click.option("--threshold", type=float, help="The least score of a class or a box.")
@click.option("--raw", is_flag=True, help="The model's outputs as they are.")
@click.option("--version", type=int, help="The model's version that must answer.")
@click.option("--version-label", help="The same, by its label.")
@click.option("--timeout", type=float, default=1800, show_default=True, help="Seconds for each request.")
@click.option("--clients", type=click.IntRange(1, 512), help="Requests in flight.  [default: 6 a replica]")
@flags.target
def command(
    tag: str,
    output: str | None,
    form: str | None,
    draw: Path | None,
    resume: bool,
    overwrite: bool,
    **rest: Any,
) -> None:
    """Answer every image in PATHS with the model TAG.

    PATHS are files, folders, globs or URIs. A video or a TIFF gets a row for each frame. A camera or a
    stream's URL is answered until Ctrl-C, always with its newest frame.

    Exits with 0 if all were answered, 3 if some files were bad, 1 if the run could not be
    finished, and 130 if it was interrupted.
    """
    from serve_app.bulk.ledger import Run

    if (resume and overwrite) or ((resume or overwrite) and not (output or draw)):
        raise click.UsageError(
            "--resume and --overwrite each need --output or --draw, and exclude each other."
        )
    form = _form(form, output, draw)
    if draw and (rest["raw"] or form == "npy"):
        raise click.UsageError("--draw can't go with --raw or an .npy file. Run the command once for each.")
    advice = " Add --resume to the same command to go on." if output or draw else ""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warnings.filterwarnings("ignore", module="PIL")  # a damaged TIFF's row says what is wrong
    try:
        failed = _run(Path(output) if output else None, form, draw, Run(tag, resume, overwrite), **rest)
    except TagserveError as error:
        raise TagserveError(error.code, error.message + advice * (error.code in MAY_PASS)) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise TagserveError(
            "unavailable", f"The answers can't be written: {error.strerror}.{advice}"
        ) from None
    except KeyboardInterrupt:
        say(f"\nInterrupted.{advice}", error=True)
        os._exit(_INTERRUPTED)  # a plain exit would wait for the requests in flight
    sys.exit(_SOME_FAILED if failed else 0)


def _form(given: str | None, output: str | None, draw: Path | None) -> str:
    """Returns the output's format, or an empty string when the drawings are all that is wanted."""
    if not output:
        if given in ("npy", "parquet", "png"):
            raise click.UsageError(f"--format {given} needs --output.")
        return given or ("" if draw else "table" if sys.stdout.isatty() else "csv")
    is_folder = output.endswith(os.sep) or os.path.isdir(output)
    form = given or ("png" if is_folder else _SUFFIXES.get(Path(output).suffix.lower()))
    if form is None or form == "table" or (is_folder and form != "png"):
        raise click.UsageError(
            "Name a .csv or .jsonl file, a .npy or .parquet file, or a folder/ for PNGs; or pass --format."
        )
    return form


def _run(
    path: Path | None,
    form: str,
    draw: Path | None,
    run: "Run",
    paths: tuple[str, ...],
    url: str,
    ca_file: str | None,
    models: str | None,
    clients: int | None,
    fps: float | None,
    live: bool | None,
    **options: Any,
) -> int:
    """Answers the photos, and returns the number of bad files, those of a resumed run included."""
    from tqdm import tqdm

    from serve_app.bulk.files import common_folder, find_files, none_found
    from serve_app.bulk.names import is_live
    from serve_app.bulk.outputs import open_outputs, refuse_early, resumes_tensors
    from serve_app.bulk.photos import require_video, survey
    from serve_app.bulk.sources import unanswered, until_stopped
    from serve_app.bulk.stream import CLIENTS_PER_REPLICA, predict_photos
    from serve_app.cli.target import reach

    places = [each for each in (path, draw) if each]
    if live := any(map(is_live, paths)) if live is None else live:
        if paths[1:]:
            raise click.UsageError("A camera or a stream never ends, so name nothing beside it.")
        require_video()
    count, has_frames = (1, True) if live else survey(find_files(paths, videos=bool(fps)))
    if not count:
        raise none_found(paths, "" if fps else " For a folder's videos, add --fps.")
    run = replace(run, has_frames=has_frames)
    refuse_early(path, form, draw, root := common_folder(paths), run)
    options["top_k"] = options["top_k"] or (1 if form == "table" else 5)
    options["raw"] |= form == "npy" or (not draw and resumes_tensors(path, form, run))
    with run.stack as stack:
        client, about = stack.enter_context(reach(run.tag, url, ca_file, models))
        about = _version_asked(about, options["version"], options["version_label"])
        frames = until_stopped(paths[0], fps, warn) if live else None
        outputs = open_outputs(path, form, draw, root, about, options, run)
        has_bar = sys.stderr.isatty() and (bool(places) or not sys.stdout.isatty())
        total = None if has_frames else count
        progress = stack.enter_context(
            tqdm(total=total, unit=" images", disable=not has_bar, dynamic_ncols=True, smoothing=0.02)
        )
        answers: Generator[Answered, None, None]
        if frames:
            if not all(each.takes_frames for each in outputs):
                raise TagserveError("bad_request", "The output has no columns for frames. Name a new one.")
            answers = client[run.tag].stream(frames, **options)
        else:
            files = find_files(paths, videos=bool(fps))
            photos = unanswered(files, fps, run, outputs, places, progress.update)
            clients = clients or CLIENTS_PER_REPLICA * max(1, len(about["replicas"]))
            answers = predict_photos(client[run.tag], photos, clients, options)  # type: ignore[arg-type]
        shown = ("raw" if options["raw"] else about["output"]["kind"]) if form == "table" else None
        answered, bad = _write(stack.enter_context(closing(answers)), outputs, run.failed, shown, progress)
    failed = len(run.failed)
    if places or bad:
        earlier = f", besides {failed - bad} from before" if failed > bad else ""
        where = f" See {' and '.join(map(str, places))}." if places else ""
        say(f"{answered} answered, {bad} bad{earlier}.{where}", error=True)
    return failed


def _version_asked(about: dict[str, Any], number: int | None, label: str | None) -> dict[str, Any]:
    """Describes the version asked for. Call it before outputs open, so that a typo overwrites nothing."""
    if label is not None and label not in about["labels"]:
        message = f"{about['tag']} has no version label {label!r}. It has: {listing(about['labels'])}."
        raise TagserveError("unknown_label", message)
    if (asked := about["labels"].get(label, number)) is None:
        return about
    served = {each["version"]: each for each in about["versions"] if each["state"] not in FAILED}
    if asked not in served:
        message = f"Version {asked} of {about['tag']} is not being served. These are: {listing(served)}."
        raise TagserveError("unknown_version", message)
    return dict(served[asked]) if served[asked]["output"] else about


def _write(
    answers: Iterable["Answered"],
    outputs: list["OutputFile"],
    failed: "Seen",
    shown: str | None,
    progress: Any,
) -> tuple[int, int]:
    """Writes the answers, and counts the good and the bad. `shown` is their kind, for a terminal's table."""
    from serve_app.bulk import table

    answered = bad = 0
    if shown:
        say(table.HEADER)
    for photo, answer in answers:
        for output in (each for each in outputs if not each.has(photo)):
            try:
                output.add(photo, answer)
            except TagserveError as error:
                if error.code in ("bad_request", "unavailable"):  # any other concerns only this picture
                    raise
                output.add(photo, answer := error)
        if shown:
            say(table.table_line(str(photo.place), answer, shown))
        progress.update()
        if isinstance(answer, TagserveError):
            bad += 1
            failed.add(photo.place)
            progress.write(printable(f"{photo.place}: {answer.message}".replace("\n", r"\n")), sys.stderr)
        else:
            answered += 1
    for output in outputs:
        output.finish()
    return answered, bad
