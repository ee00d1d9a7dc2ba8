"""What is particular to a bucket: rights to one prefix, the cost of listing, and uploads under way."""

import asyncio
import json
import logging
import os

import pytest
from botocore.exceptions import ClientError
from s3fs.errors import translate_boto_error

from deployments.contract.options import ServerOptions
from deployments.machine.store import open_store
from deployments.sources import settling
from deployments.sources.catalog import Catalog, Control
from deployments.sources.settling import Settler
from deployments.sources.watcher import Watcher
from tests.support import gcs, toy
from tests.support.servers import tagserve_process

WEIGHTS = (toy.MAGIC + json.dumps({"number": 1, "outputs": 2})).encode()


@pytest.fixture
def put(tmp_path, monkeypatch):
    monkeypatch.setenv("TAGSERVE_PLUGINS", toy.__name__)
    store = open_store(f"memory://{tmp_path}")
    store.write(f"{store.root}/m/1/weights", WEIGHTS)
    return lambda name, data: store.write(f"{store.root}/{name}", data)


def catalog(location, **options):
    return Catalog(ServerOptions(models=str(location), **options), Control())


def test_gs_with_rights_to_one_prefix():
    objects = {"models/m/1/weights": WEIGHTS, "models/m/model.yaml": b"output: {labels: names.txt}"}
    with gcs.bucket(objects | {"models/m/names.txt": b"no\nyes", "secret/m/weights": WEIGHTS}) as variables:
        environment = os.environ | variables | toy.ENVIRONMENT
        planned = tagserve_process("plan", "gs://team/models", "--json", env=environment).stdout
        assert [(each["tag"], each["engine"]) for each in json.loads(planned)["models"]] == [("m", "toy")]
        refused = tagserve_process("run", "gs://team/secret", env=environment, check=False).stderr
        assert "gs://team/secret can't be read: Access is denied, so the credentials" in refused


@pytest.mark.parametrize(
    ("code", "status"), [("ConditionalRequestConflict", 409), ("PreconditionFailed", 412)]
)
def test_a_writer_that_loses_a_race_is_told_so_by_any_s3(monkeypatch, code, status):
    def refuse(*_):
        reply = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
        raise translate_boto_error(ClientError(reply, "PutObject"))

    monkeypatch.setattr((store := open_store("memory://race"))._files, "open", refuse)
    with pytest.raises(FileExistsError):
        store.write("race/.lock", b"", exclusive=True)


def test_a_bucket_is_polled_seldom_unless_the_flag_says_otherwise(tmp_path, put):
    catalogs = (
        catalog(tmp_path),
        catalog(f"memory://{tmp_path}"),
        catalog(f"memory://{tmp_path}", poll_seconds=2),
    )
    assert [each.scan() is not None and each.poll_seconds for each in catalogs] == [1, 30, 2]


def test_a_version_waits_for_the_rest_of_its_upload_but_a_promotion_does_not(tmp_path, put):
    found, settler = catalog(f"memory://{tmp_path}"), Settler()

    def settled(*times):
        return [settler.settle(found.scan(), now)["m"] for now in times][-1]

    settled(0)
    put("m/2/weights", WEIGHTS)
    assert list(settled(1, 2, 12).versions) == [1]
    put("m/2/model.yaml", b"image: {color: bgr}")
    assert list(settled(13, 14, 27).versions) == [1]
    assert settled(28).versions[2].settings.image.color == "bgr"
    put("m/model.yaml", b"versions: {traffic: {1: 100}}")
    assert settled(29, 30).policy.traffic == {1: 100}


def test_a_caller_who_waits_for_a_change_need_not_wait_for_the_next_poll(tmp_path, put, monkeypatch):
    monkeypatch.setattr(settling, "_UPLOAD_SECONDS", 2.5)

    async def run():
        changed = asyncio.Event()
        watcher = Watcher(
            catalog(f"memory://{tmp_path}", poll_seconds=3600), None, changed.set, logging.DEBUG
        )
        task = asyncio.create_task(watcher.keep_scanning())
        await changed.wait()
        put("m/2/weights", WEIGHTS)
        await asyncio.wait_for(watcher.catch_up(), 120)
        task.cancel()
        return list(watcher.wanted["m"].versions)

    assert asyncio.run(run()) == [1, 2]
