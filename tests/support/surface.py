"""The public surface as lines of text, so that a release's can be kept and later ones held to it."""

import inspect
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

import serve_app
from deployments.contract.errors import HTTP_STATUS
from deployments.contract.options import ServerOptions
from deployments.contract.settings import Settings
from deployments.router.handle import HandleApi
from deployments.router.monitoring.metrics import FAMILIES
from serve_app.cli import main
from tests.support.data import ROOT
from tests.support.echo import Echo


def released(name):
    """What every release so far has had."""
    files = list((ROOT / "tests/released").glob(f"*/{name}.txt"))
    assert files
    return {line for file in files for line in file.read_text().splitlines()}


def declared():
    for name in serve_app.__all__:
        yield from _python(name, getattr(serve_app, name))
    yield from _python("handle", HandleApi)
    for name, command in main.commands.items():
        yield f"tagserve {name} requires {[each.name for each in command.params if each.required]}"
        for each in command.params:
            for flag in each.opts + each.secondary_opts:
                yield f"tagserve {name} {flag}{' (a switch)' * getattr(each, 'is_flag', False)}"
                yield from (f"tagserve {name} {flag} {value}" for value in getattr(each.type, "choices", ()))
    yield from _fields("option ", ServerOptions)
    yield from _fields("setting ", Settings)
    yield from (f"metric {name} {family.kind}" for name, family in FAMILIES.items())
    yield from (f"error {code} {status}" for code, status in HTTP_STATUS.items())
    yield from (f"grpc {name}" for name in Echo().methods)


def fields_of(value, path):
    """Of a JSON reply."""
    yield path
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from fields_of(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from fields_of(inner, f"{path}[]")


def _python(name, value):
    yield name
    if inspect.isclass(value):
        yield from (f"{name}.{field}" for field in getattr(value, "__dataclass_fields__", ()))
        for key, member in inspect.getmembers(value):
            ours = inspect.isfunction(member) or isinstance(member, property)
            if ours and (not key.startswith("_") or key.endswith(("init__", "item__", "enter__", "exit__"))):
                yield from _python(f"{name}.{key}", member)
    elif callable(value):
        parameters = [each for each in inspect.signature(value).parameters.values() if each.name != "self"]
        required = [each.name for each in parameters if each.default is each.empty]
        yield f"{name} {'is awaited and ' * inspect.iscoroutinefunction(value)}requires {required}"
        for place, each in enumerate(parameters):
            where = f" at {place}" * (each.kind == each.POSITIONAL_OR_KEYWORD)
            yield f"{name}({each.name}{where}{f' = {each.default!r}' * (each.default is not each.empty)})"
            for options in get_args(each.annotation) if each.kind == each.VAR_KEYWORD else ():
                yield from (f"{name}({key})" for key in options.__annotations__)


def _fields(prefix, model):
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from _fields(f"{prefix}{name}.", type(field.default))
        else:
            yield f"{prefix}{name} = {field.default!r}"
            yield from (f"{prefix}{name} may be {value}" for value in _choices(field.annotation))


def _choices(annotation):
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [value for inner in get_args(annotation) for value in _choices(inner)]


if __name__ == "__main__":
    print(*sorted(set(declared())), sep="\n")
