"""What is prepared while Ray starts."""

from deployments.contract.options import ServerOptions
from deployments.prepare.launch import snapshot_key
from deployments.prepare.staging import stage
from deployments.snapshots.cache import Cache
from deployments.snapshots.snapshot import is_whole
from deployments.sources.catalog import Catalog, Control
from serve_app.launch import head_start
from tests.support import toy
from tests.support.servers import wait_until


def test_the_supervisor_finds_the_newest_version_s_snapshot(tmp_path, monkeypatch):
    for name, value in (toy.ENVIRONMENT | {"TAGSERVE_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    for version in (1, 2):
        toy.write(tmp_path / f"models/m/{version}", version)
    head_start.begin(options := ServerOptions(models=str(tmp_path / "models")))
    old, new = (
        Cache().snapshot(snapshot_key(stage(source, tmp_path / "staged"), source.settings)).folder
        for _, source in sorted(Catalog(options, Control()).scan()["m"].versions.items())
    )
    wait_until(lambda: is_whole(new))
    assert not old.exists()
