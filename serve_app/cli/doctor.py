"""`tagserve doctor`"""

import click

from serve_app.cli.terminal import say, size


@click.command("doctor")
@click.option("--gpu", type=click.IntRange(0), help="The card to check.  [default: the first]")
def command(gpu: int | None) -> None:
    """Check this machine's GPU: visible, limit held, same answers as the CPU, speed.

    Exits with 1 if a check fails. A machine with no card passes.
    """
    from importlib.metadata import version

    from deployments.machine import hardware
    from deployments.machine.libraries import quietly
    from deployments.supervisor.local_hardware import card_names, count_cards
    from serve_app.offline.gpu_checks import check_card

    say(
        ", ".join(
            f"{name} {version(name)}" for name in ("tagserve", "ray", "tensorflow", "keras", "openvino")
        )
    )
    cards = count_cards()
    say(f"{hardware.usable_cores()} cores, {size(hardware.usable_memory())} of memory, {cards} GPUs")
    if gpu is None and not cards:
        say("The NVIDIA driver shows no card, so models run on the CPU. If there is one, check `nvidia-smi`.")
        return
    card = card_names(cards)[0] if gpu is None else str(gpu)
    say(f"\nChecking GPU {card}; this takes about a minute.")
    with quietly():
        checks = list(check_card(card))
    for check in checks:
        say(f"  {'ok    ' if check.passed else 'FAILED'}  {check.name}: {check.detail}")
    if not all(check.passed for check in checks):
        raise SystemExit(1)
