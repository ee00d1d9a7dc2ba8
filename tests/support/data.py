"""Real models and images that other people made. They are optional, and never part of the project."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DATA = Path(os.environ.get("TAGSERVE_TEST_DATA", ROOT.parent / "shared" / "data"))

OTHER_PYTHON = ROOT / ".venv-triton/bin/python"
needs_other_python = pytest.mark.skipif(
    not OTHER_PYTHON.exists(),
    reason="tritonclient and pandas have their own environment, which `make test` sets up",
)
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="no real data: set TAGSERVE_TEST_DATA")
