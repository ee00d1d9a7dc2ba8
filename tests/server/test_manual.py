"""The manual's examples run, and what it names exists."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from deployments.contract.settings_file import merge_settings, read_settings
from deployments.monitoring.metrics import FAMILIES
from serve_app.cli import main
from serve_app.demo.digits import draw_digit
from tests.support.data import ROOT
from tests.support.images import pixels
from tests.support.servers import NO_SCALE, Server
from tests.support.videos import write_clip

PAGES = {
    path: path.read_text()
    for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")))
}
# These install, change the machine, or need Docker, Kubernetes or a cloud. The files that they use have
# their own tests, in tests/cluster and tests/project. test_retraining.py runs the other page.
PAGES_NOT_RUN = {"deploying.md", "retraining.md"}
LINES_NOT_RUN = ("make ", "pip install ")
NOT_OURS = {"--data-binary", "--build-arg", "--shm-size", "--help", "--port", "--no-deps", "--target"}


def blocks(page, *languages):
    return re.findall(rf"(?ms)^```({'|'.join(languages)})\n(.*?)^```", PAGES[page])


def examples(page):
    """Each shell line and each Python program, in order. Python that prints nothing is a hook."""
    for language, code in blocks(page, "sh", "console", "python"):
        if language == "python":
            yield from [(sys.executable, code)] if "print(" in code else []
        else:
            lines = code.splitlines() if language == "sh" else re.findall(r"(?m)^\$ (.*)", code)
            yield from (("sh", line) for line in lines if not line.startswith(LINES_NOT_RUN))


def run(program, code, server, folder):
    code = code.replace("8501", str(server.port)).replace("8502", str(server.tcp_port))
    code = code.replace("serve_app/demo/", "").replace("curl ", "curl --fail ")
    environment = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "TAGSERVE_URL": server.url,
        "RAY_ADDRESS": server.printed("Ray"),
        "no_proxy": "*",
    }
    result = subprocess.run(
        [program, "-c", code],
        cwd=folder,
        env=os.environ | environment | NO_SCALE,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0 and '"error"' not in result.stdout, code + result.stdout + result.stderr
    return result.stdout


def run_a_server(line, folder):
    """As the line says, but on free ports."""
    ports = r"(--(?:http-port|rest_api_port|grpc-port|port))[= ]\d+"
    named = re.findall(ports, line)
    flags = {"port_flags": ("--rest_api_port", "--port")} if "--port" in named else {}
    with Server(None, *shlex.split(re.sub(ports, "", line))[2:], cwd=folder, **flags) as server:
        assert server.client["digits"].predict(folder / "models/digits/seven.png").label == "7"


def write_photos(folder):
    (folder / "photos").mkdir()
    for name in ("cat.jpg", "photos/a.jpg", "photos/b.jpg"):
        shutil.copyfile(ROOT / "serve_app/demo/cat.jpg", folder / name)


@pytest.fixture(scope="module")
def reader(tmp_path_factory, demo_models, animals):
    """A server on the demo's models, in the folder that the manual's reader works in."""
    folder, random = tmp_path_factory.mktemp("reader"), np.random.default_rng(3)
    shutil.copytree(demo_models, folder / "models")
    write_photos(folder)
    write_clip(folder / "clip.mp4", map(pixels, range(30)))
    for number in range(60):
        (digit := folder / f"holdout/{number % 10}").mkdir(parents=True, exist_ok=True)
        draw_digit(number % 10, random).save(digit / f"{number}.png")
    with Server(folder / "models", env=NO_SCALE) as server:
        yield server


def test_the_first_example_and_the_api_page_s_run_on_a_small_model(zoo, tmp_path):
    write_photos(tmp_path)
    curl = next(examples(ROOT / "README.md"))
    for program, code in (curl, *examples(ROOT / "docs/apis.md")):
        assert run(program, code.replace("animals", "shapes").replace("224", "16"), zoo, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [each for each in PAGES if each.name not in PAGES_NOT_RUN and any(examples(each))],
    ids=lambda each: each.name,
)
def test_a_page_s_examples_run_in_order(reader, page):
    folder = reader.models.parent
    for program, code in examples(page):
        if code.startswith("tagserve run "):
            run_a_server(code, folder)
        else:
            said = run(program, code, reader, folder)
            assert said or (program == "sh" and not code.startswith("curl")), code
        if code.startswith("cp -r holdout"):  # after which the page says to add its settings
            with (reader.models / "digits/model.yaml").open("a") as settings:
                settings.write(blocks(page, "yaml")[0][1])


def test_the_settings_shown_are_valid():
    for page in PAGES:
        for _, code in blocks(page, "yaml"):
            assert merge_settings(read_settings(code.encode(), page.name)).model_dump(exclude_defaults=True)


def test_the_flags_and_metrics_named_exist():
    flags = {
        name
        for each in main.commands.values()
        for option in each.params
        for name in option.opts + option.secondary_opts
    }
    for path, text in PAGES.items():
        if path.name != "benchmarks.md":
            assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*[a-z](?![\w-])", text)) <= flags | NOT_OURS, path
    assert all(f"`{name}" in PAGES[ROOT / "docs/operations.md"] for name in FAMILIES)


def test_every_link_leads_somewhere():
    for path, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / file).resolve() if file else path
            assert target.exists(), (path, file)
            titles = re.findall(r"(?m)^#+ (.*)", PAGES.get(target, "").lower())
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles
            ], anchor
