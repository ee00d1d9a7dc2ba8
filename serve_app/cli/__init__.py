"""The `tagserve` command. Each subcommand imports what it needs only when it runs."""

from typing import Any

import click

from deployments.contract.errors import TagserveError
from serve_app.cli import (
    bench,
    calibrate,
    demo,
    deploy,
    doctor,
    evaluate,
    export,
    inspect,
    plan,
    predict,
    promote,
    run,
    status,
)
from serve_app.cli.terminal import printable


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TagserveError as error:
            raise click.ClickException(printable(error.message)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tagserve")
def main() -> None:
    """Serve a folder of Keras and TensorFlow image models by tag."""


for module in (
    run,
    demo,
    predict,
    status,
    inspect,
    calibrate,
    evaluate,
    export,
    deploy,
    promote,
    bench,
    plan,
    doctor,
):
    main.add_command(module.command)
