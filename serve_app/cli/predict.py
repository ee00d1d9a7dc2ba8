"""`tagserve predict`"""

import os
import signal
import sys
import threading
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from deployments.contract.errors import TagserveError
from serve_app.cli import flags
from serve_app.cli.terminal import printable, say

if TYPE_CHECKING:
    from serve_app.bulk.formats import Format
    from serve_app.bulk.stream import Answered

_SOME_FAILED = 3
_INTERRUPTED = 130
_SUFFIXES = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}


@click.command("predict")
@click.argument("tag")
@click.argument("paths", nargs=-1, required=True)
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="A .csv or .jsonl file."
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "csv", "jsonl"]),
    help="[default: by the file's name; a table on a terminal, else CSV]",
)
@click.option("--resume", is_flag=True, help="Go on with that file, and skip what it has.")
@click.option("--overwrite", is_flag=True, help="Replace that file.")
@click.option("--top-k", type=click.IntRange(1), help="Classes per image.  [default: 5; 1 in a table]")
@click.option("--raw", is_flag=True, help="The model's outputs as they are.")
@click.option("--version", type=int, help="The model's version that must answer.")
@click.option("--version-label", help="The same, by its label.")
@click.option("--timeout", type=float, default=1800, show_default=True, help="Seconds for each request.")
@click.option("--clients", type=click.IntRange(1, 512), help="Requests in flight.  [default: 6 a replica]")
@flags.target
def command(output: Path | None, form: str | None, resume: bool, overwrite: bool, **rest: Any) -> None:
    """Answer every image in PATHS, which are files, folders or globs, with the model TAG.

    Exits with 0 if all were answered, 3 if some files were bad, 1 if the run could not be
    finished, and 130 if it was interrupted.
    """
    if (resume and overwrite) or ((resume or overwrite) and not output):
        raise click.UsageError("--resume and --overwrite each need --output, and exclude each other.")
    form = form or (
        _SUFFIXES.get(output.suffix.lower()) if output else "table" if sys.stdout.isatty() else "csv"
    )
    if form is None or (output and form == "table"):
        raise click.UsageError("Name a .csv or .jsonl file, or pass --format csv or --format jsonl.")
    advice = " Add --resume to the same command to go on." if output else ""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        failed = _run(output, form, resume, overwrite, **rest)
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


def _run(
    path: Path | None,
    form: str,
    resume: bool,
    overwrite: bool,
    tag: str,
    paths: tuple[str, ...],
    url: str,
    ca_file: str | None,
    models: str | None,
    clients: int | None,
    **options: Any,
) -> int:
    """Gives the number of bad files, those before an interruption included."""
    from serve_app.bulk.formats import Csv, JsonLines, name_of
    from serve_app.bulk.ledger import Seen, open_output, recover, refuse_existing
    from serve_app.bulk.stream import CLIENTS_PER_REPLICA, predict_files
    from serve_app.cli.target import reach, some_photos

    photos, seen = some_photos(paths), Seen()
    if path and not (resume or overwrite):
        refuse_existing(path)
    options["top_k"] = options["top_k"] or (1 if form == "table" else 5)
    with ExitStack() as stack:
        client, about = stack.enter_context(reach(tag, url, ca_file, models))
        asked = about["labels"].get(options["version_label"], options["version"])
        about = next(
            (each for each in about["versions"] if each["version"] == asked and each["output"]), about
        )
        kind = "raw" if options["raw"] else about["output"]["kind"]
        columns = "raw" if about["output"].get("inferred") else kind  # which has room for `outputs`
        forms: dict[str, Format] = {"csv": Csv(tag, columns, options["top_k"]), "jsonl": JsonLines(tag)}
        output = stack.enter_context(open_output(path, resume, overwrite)) if path else sys.stdout.buffer
        failed = recover(output, forms[form], tag, seen) if resume and output.seekable() else 0
        if form in forms and not (path and output.seekable() and output.tell()):
            output.write(forms[form].header.encode())

        progress = stack.enter_context(
            _progress_bar(paths, shown=path is not None or not sys.stdout.isatty())
        )

        def is_new(file: Path) -> bool:
            if not (new := seen.add(name_of(file))):
                progress.update()
            return new

        clients = clients or CLIENTS_PER_REPLICA * max(1, len(about["replicas"]))
        answers = predict_files(client[tag], filter(is_new, photos), clients, options)  # type: ignore[arg-type]
        answered, bad = _write(stack.enter_context(closing(answers)), output, forms.get(form), kind, progress)
    if path or bad:
        earlier = f", besides {failed} from before" if failed else ""
        say(f"{answered} answered, {bad} bad{earlier}." + (f" See {path}." if path else ""), error=True)
    return failed + bad


def _write(
    answers: Iterable["Answered"], output: BinaryIO, form: "Format | None", kind: str, progress: Any
) -> tuple[int, int]:
    from serve_app.bulk import table
    from serve_app.bulk.formats import name_of

    answered = bad = 0
    if not form:
        say(table.HEADER)
    for file, answer in answers:
        name = name_of(file)
        line = form.write(name, answer) if form else printable(table.table_line(name, answer, kind)) + "\n"
        output.write(line.encode())
        output.flush()
        progress.update()
        if isinstance(answer, TagserveError):
            bad += 1
            progress.write(printable(f"{name}: {answer.message}".replace("\n", r"\n")), sys.stderr)
        else:
            answered += 1
    return answered, bad


def _progress_bar(paths: tuple[str, ...], shown: bool) -> Any:
    """The files are counted alongside, so that the first answers don't wait for the last folder."""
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
