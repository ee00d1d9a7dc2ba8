"""What the architecture page says stays in one folder does."""

import ast
import re

from deployments.engines import _ENGINES
from deployments.prepare.formats import _FORMATS
from deployments.prepare.launch import SNAPSHOT_CODE
from tests.support.data import ROOT


def sources(*outside):
    paths = (path for top in ("deployments", "serve_app") for path in (ROOT / top).rglob("*.py"))
    return [
        path
        for path in paths
        if not any(path.is_relative_to(ROOT / "deployments" / each) for each in outside)
    ]


def test_only_formats_and_engines_branch_on_their_names():
    names = {each.name for each in (*_ENGINES, *_FORMATS)}
    # In TensorFlow Serving's config, "tensorflow" is that protocol's own word for a platform.
    for path in sources("engines", "prepare/formats", "contract/model_config.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Compare | ast.MatchValue | ast.IfExp):
                words = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
                assert not words & names, f"{path}, line {node.lineno}"


def test_only_ray_compat_uses_ray_s_private_names():
    """ruff's SLF001 finds private attributes of objects."""
    private = re.compile(
        r"\b(ray|serve)(\.\w+)*(\.| import (.*, )?)(_[a-z]|experimental|dashboard|context)"
        r"|[( ]_[a-z]\w*=|RAY_(?!AUTH_TOKEN)\w+"
    )
    for use in ("ray._private", "from ray import serve, _private", "run(app, _blocking=False)", "RAY_x"):
        assert private.search(use)
    for path in sources("ray_compat"):
        assert not (found := private.search(path.read_text())), f"{path}: {found[0]}"


def test_the_code_that_makes_snapshots_imports_no_other_folder():
    """Or a change to that folder would leave stale snapshots in use."""
    paths = [path for folder in SNAPSHOT_CODE for path in (ROOT / "deployments" / folder).rglob("*.py")]
    imported = {
        name for path in paths for name in re.findall(r"deployments(?:\.| import )(\w+)", path.read_text())
    }
    assert imported == set(SNAPSHOT_CODE)


def test_the_architecture_page_s_tree_is_the_real_one():
    page = (ROOT / "docs/architecture.md").read_text()
    rows = re.findall(r"(?m)^\| `((?:deployments|serve_app)/\w+)/` \|.*\| (?:`(.*)` )?\|$", page)
    folders = [
        path.parent for top in ("deployments", "serve_app") for path in ROOT.glob(f"{top}/*/__init__.py")
    ]
    assert sorted(ROOT / folder for folder, _ in rows) == sorted(folders)
    assert all((ROOT / folder / first).exists() for folder, first in rows)


def test_no_message_or_page_shows_a_setting_in_a_form_that_is_refused():
    for path in (*sources(), ROOT / "README.md", *ROOT.glob("docs/*.md")):
        assert not (found := re.search(r"`[a-z_]+\.[a-z_]+: ", path.read_text())), f"{path}: {found[0]}"
