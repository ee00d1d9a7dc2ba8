"""Lets a command's flags come from `TAGSERVE_` variables and from a YAML file."""

import difflib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import click
from click.core import ParameterSource

from deployments.contract.errors import TagserveError
from serve_app.cli.terminal import warn
from serve_app.launch.config_file import read_config

_PREFIX = "TAGSERVE_"
_READ_ELSEWHERE = ("MODELS", "API_KEY", "ADMIN_KEY", "CACHE", "DISABLE", "PLUGINS", "URL", "CA_FILE")
_GUARDS = ("API_KEY_FILE", "ADMIN_KEY_FILE", "TLS_CERT", "TLS_KEY", "SSL_CONFIG_FILE", "USE_ALTS_CREDENTIALS")
_MEANT = {"PORT": ["HTTP_PORT"], "KEY": ["API_KEY"]}
# What Kubernetes sets for each Service. One named tagserve-grpc gives TAGSERVE_GRPC_PORT=tcp://...
_INJECTED = re.compile(r"\w+_PORT=(tcp|udp|sctp)://|\w+_(SERVICE_(HOST|PORT)|PORT_\d+_)")
_PLACES = "tagserve.config.places"


class Configurable(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        variables = {
            name.removeprefix(_PREFIX)
            for name, value in os.environ.items()
            if name.startswith(_PREFIX) and not _INJECTED.match(f"{name}={value}")
        }
        flags = {str(each.name).upper(): each for each in self.params if isinstance(each, click.Option)}
        for name, flag in flags.items():
            flag.envvar = _PREFIX + name if name in variables else None
        for name in sorted(variables.intersection(_GUARDS)):
            if (name in flags) != bool(os.environ[_PREFIX + name]):
                cause = "is set but empty" if name in flags else "is not supported"
                raise click.UsageError(
                    f"${_PREFIX}{name} {cause}, which would leave the server open. Unset it."
                )
        known = [*flags, *_READ_ELSEWHERE]
        for name in sorted(variables.difference(known)):
            # A name that is near none of ours may be the user's own.
            if near := _MEANT.get(name) or difflib.get_close_matches(name, known, 1):
                warn(f"${_PREFIX}{name} is not read. Did you mean ${_PREFIX}{near[0]}?")
        try:
            return super().parse_args(ctx, args)
        except click.BadParameter as error:
            error.param_hint = _origin(ctx, error.param) if error.param else None
            raise


@contextmanager
def naming_origins(ctx: click.Context) -> Iterator[None]:
    """Makes an error about a flag name the variable or the line that gave its value."""
    try:
        yield
    except TagserveError as error:
        flag, _, cause = error.message.partition(": ")
        for parameter in ctx.command.params:
            if flag in parameter.opts and (origin := _origin(ctx, parameter)):
                raise TagserveError(error.code, f"{origin}: {cause}") from None
        raise


def is_from_file(ctx: click.Context, name: str) -> bool:
    return ctx.get_parameter_source(name) == ParameterSource.DEFAULT_MAP


def _origin(ctx: click.Context, parameter: click.Parameter) -> str | None:
    name = str(parameter.name)
    if ctx.get_parameter_source(name) == ParameterSource.ENVIRONMENT:
        return f"${parameter.envvar}"
    return ctx.meta[_PLACES][name] if is_from_file(ctx, name) else None


def _read_file(ctx: click.Context, own: click.Parameter, file: str | None) -> None:
    if file:
        flags = [str(each.name) for each in ctx.command.params if each is not own]
        ctx.default_map, ctx.meta[_PLACES] = read_config(file, flags)


option = click.option(
    "--config",
    metavar="FILE",
    is_eager=True,
    expose_value=False,
    callback=_read_file,
    help="YAML with values for any of these flags, and `models`.",
)
