"""`tagserve predict`"""

import os
import signal
import sys
import threading
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from deployments.contract.errors import TagserveError, listing
from deployments.contract.states import FAILED
from serve_app.cli import flags
from serve_app.cli.terminal import printable, say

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
    help="For the photos with their answers drawn on.",
)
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
    """Answer every image in PATHS, which are files, folders or globs, with the model TAG.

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
    try:
        failed = _run(Path(output) if output else None, form, draw, Run(tag, resume, overwrite), **rest)
    except TagserveError as error:
        transient = error.code in ("unavailable", "overloaded", "deadline_exceeded", "not_ready", "internal")
        raise TagserveError(error.code, error.message + advice * transient) from None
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
    **options: Any,
) -> int:
    """Answers the photos, and returns the number of bad files, those of a resumed run included."""
    from serve_app.bulk.formats import name_of
    from serve_app.bulk.ledger import Seen
    from serve_app.bulk.outputs import open_outputs, refuse_early, resumes_tensors
    from serve_app.bulk.photos import absolute, common_folder
    from serve_app.bulk.stream import CLIENTS_PER_REPLICA, predict_files
    from serve_app.cli.target import reach, some_photos

    photos, seen, places = some_photos(paths), Seen(), [each for each in (path, draw) if each]
    refuse_early(path, form, draw, root := common_folder(paths), run)
    options["top_k"] = options["top_k"] or (1 if form == "table" else 5)
    options["raw"] |= form == "npy" or (not draw and resumes_tensors(path, form, run))
    with run.stack as stack:
        client, about = stack.enter_context(reach(run.tag, url, ca_file, models))
        about = _version_asked(about, options["version"], options["version_label"])
        outputs = open_outputs(path, form, draw, root, about, options, run)
        progress = stack.enter_context(_progress_bar(paths, shown=bool(places) or not sys.stdout.isatty()))
        ours = tuple(f"{absolute(each)}{os.sep}" for each in places)  # they may lie among the photos

        def is_new(file: Path) -> bool:
            name = name_of(file)
            is_done = run.resume and all(name in each.seen for each in outputs)
            if not (new := seen.add(name) and not is_done and not os.path.abspath(file).startswith(ours)):
                progress.update()
            return new

        clients = clients or CLIENTS_PER_REPLICA * max(1, len(about["replicas"]))
        answers = predict_files(client[run.tag], filter(is_new, photos), clients, options)  # type: ignore[arg-type]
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
    from serve_app.bulk.formats import name_of

    answered = bad = 0
    if shown:
        say(table.HEADER)
    for file, answer in answers:
        name = name_of(file)
        for output in (each for each in outputs if name not in each.seen):
            try:
                output.add(file, answer)
            except TagserveError as error:
                if error.code == "bad_request":  # any other error concerns only this file's picture
                    raise
                output.add(file, answer := error)
        if shown:
            say(table.table_line(name, answer, shown))
        progress.update()
        if isinstance(answer, TagserveError):
            bad += 1
            failed.add(name)
            progress.write(printable(f"{name}: {answer.message}".replace("\n", r"\n")), sys.stderr)
        else:
            answered += 1
    for output in outputs:
        output.finish()
    return answered, bad


def _progress_bar(paths: tuple[str, ...], shown: bool) -> Any:
    """Returns a progress bar. A thread counts the files, so the first answers don't wait for the count."""
    from tqdm import tqdm

    from serve_app.bulk.photos import find_photos

    bar = tqdm(
        unit=" images", disable=not (shown and sys.stderr.isatty()), dynamic_ncols=True, smoothing=0.02
    )

    def count() -> None:
        bar.total = sum(1 for _ in find_photos(paths))

    if not bar.disable:
        threading.Thread(target=count, daemon=True).start()
    return bar
