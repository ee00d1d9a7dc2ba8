"""`tagserve doctor`"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from deployments.contract.errors import TagserveError
from serve_app.cli import flags
from serve_app.cli.terminal import say, size

if TYPE_CHECKING:
    from serve_app.doctor.visibility import Check

_PACKAGES = ("tagserve", "ray", "tensorflow", "keras", "openvino", "onnxruntime", "nvidia-cudnn-cu12")


@click.command("doctor")
@click.argument("models", required=False)
@click.option("--gpu", type=click.IntRange(0), help="The card to check.  [default: the first]")
@flags.scale
def command(models: str | None, gpu: int | None) -> None:
    """Check this machine's GPU: visible, limit held, libraries, same answers as the CPU, speed.

    With MODELS, run each of those as a replica would, at each precision. What it prints can be pasted into a
    bug report. Exits with 1 if a check fails. A machine with no card passes.
    """
    import os

    from deployments.machine.cards import given_cards
    from serve_app.doctor.checks import check_models, check_small_network
    from serve_app.doctor.visibility import check_visibility

    cards = given_cards()
    if gpu is not None:
        if "CUDA_VISIBLE_DEVICES" in os.environ and str(gpu) not in cards:
            raise TagserveError("bad_request", f"GPU {gpu} is not in CUDA_VISIBLE_DEVICES. Name one that is.")
        cards = (str(gpu),)
    say(f"This takes about a minute{' for each model' if models else ''}.", error=True)
    say("```")
    _describe_machine(cards)
    if models:
        passed = _report(check_models(models, cards))
        if cards and not passed:
            _report(check_visibility(cards[0]))
    else:
        passed = not cards or (_report(check_visibility(cards[0])) and _report(check_small_network(cards[0])))
    say("```")
    if not passed:
        raise SystemExit(1)


def _describe_machine(cards: tuple[str, ...]) -> None:
    import platform
    from importlib.metadata import distributions

    from deployments.machine import hardware
    from deployments.machine.cards import driver_version, find_card
    from deployments.machine.libraries import onnxruntime_for_cards

    say(
        ", ".join(
            f"{name} {each.version}" for name in _PACKAGES for each in list(distributions(name=name))[:1]
        )
    )
    if build := onnxruntime_for_cards():
        say(f"onnxruntime-gpu {build.version}")
    say(f"Python {platform.python_version()} on {platform.platform()}")
    say(f"{hardware.usable_cores()} cores, {size(hardware.usable_memory())} of memory, {len(cards)} GPUs")
    try:
        say(f"NVIDIA driver {driver_version()}")
    except TagserveError as error:
        say(error.message)
    for name in cards:
        if card := find_card(name):
            capability = ".".join(map(str, card.capability or "?"))
            memory = f"{size(card.memory_bytes)} of which {size(card.used_bytes)} in use"
            say(f"GPU {name}: {card.model}, {memory}, compute capability {capability}")
    if not cards:
        say("There is no card, so models run on the CPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES.")


def _report(checks: Iterable["Check"]) -> bool:
    passed = True
    for check in checks:
        say(f"  {'ok    ' if check.passed else 'FAILED'}  {check.name}: {check.detail}")
        passed &= check.passed
    return passed
