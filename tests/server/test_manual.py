"""The manual's examples run, and what it names exists."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from deployments.contract.settings_file import merge_settings, read_settings
from deployments.monitoring.metrics import FAMILIES
from serve_app.cli import main
from tests.support.data import ROOT

PAGES = {
    path: path.read_text()
    for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")))
}
# The other lines install, start a server on a fixed port, or need a cloud.
RUNNABLE = re.compile(r"(?m)^(?:\$ )?((?:curl|tagserve (?:predict|bench|plan|status)) .*)")
NOT_OURS = {"--data-binary", "--build-arg", "--shm-size", "--help"}


def blocks(*languages):
    fence = re.compile(rf"(?ms)^```(?:{'|'.join(languages)})\n(.*?)^```")
    return [(path.name, code) for path, text in PAGES.items() for code in fence.findall(text)]


def examples():
    for page, code in blocks("python"):
        if "print(" in code:  # the rest are hooks, which a server calls
            marks = [pytest.mark.slow] if "serve_models(" in code else []
            yield pytest.param(sys.executable, code, id=page, marks=marks)
    for page, code in blocks("sh", "console"):
        if lines := RUNNABLE.findall(code):
            yield pytest.param("sh", "set -e\n" + "\n".join(lines).replace("curl", "curl -f"), id=page)


@pytest.mark.parametrize(("program", "code"), examples())
def test_an_example_runs(zoo, animals, tmp_path, program, code):
    (tmp_path / "photos").mkdir()
    for name in ("cat.jpg", "photos/a.jpg", "photos/b.jpg"):
        shutil.copyfile(ROOT / "serve_app/demo/cat.jpg", tmp_path / name)
    shutil.copytree(animals, tmp_path / "models/animals")
    code = (
        code.replace("8501", str(zoo.port)).replace("8502", str(zoo.tcp_port)).replace("serve_app/demo/", "")
    )
    environment = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "TAGSERVE_URL": zoo.url,
        "RAY_ADDRESS": zoo.printed("Ray"),
        "no_proxy": "*",
    }
    result = subprocess.run(
        [program, "-c", code],
        cwd=tmp_path,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0 and result.stdout and '"error"' not in result.stdout, (
        result.stdout + result.stderr
    )


def test_the_settings_shown_are_valid():
    for page, code in blocks("yaml"):
        assert merge_settings(read_settings(code.encode(), page)).model_dump(exclude_defaults=True)


def test_the_flags_and_metrics_named_exist():
    flags = {
        name
        for each in main.commands.values()
        for option in each.params
        for name in option.opts + option.secondary_opts
    }
    for path, text in PAGES.items():
        if path.name != "benchmarks.md":
            assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*[a-z](?![\w-])", text)) <= flags | NOT_OURS | {
                "--port"
            }, path
    assert all(f"`{name}" in PAGES[ROOT / "docs/monitoring.md"] for name in FAMILIES)


def test_every_link_leads_somewhere():
    for path, text in PAGES.items():
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / file).resolve() if file else path
            assert target.exists(), (path, file)
            titles = re.findall(r"(?m)^#+ (.*)", PAGES.get(target, "").lower())
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles
            ], anchor
