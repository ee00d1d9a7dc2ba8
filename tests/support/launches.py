"""`tagserve run`, up to the moment when it would start the server."""

from types import SimpleNamespace
from unittest.mock import patch

from click.testing import CliRunner

from serve_app.cli import main


def launch(*arguments, **variables):
    """What it said, and unless it refused, its `options` and `launch`."""
    with patch("serve_app.launch.server.run_server") as run, patch("serve_app.cli.narrator.Narrator"):
        result = CliRunner().invoke(
            main, ["run", *map(str, arguments)], env=variables, catch_exceptions=False
        )
    assert run.called == (result.exit_code == 0)
    options, launched = run.call_args.args[:2] if run.called else (None, None)
    return SimpleNamespace(options=options, launch=launched, said=result.output)
