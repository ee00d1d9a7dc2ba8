"""A format and engines that the source has never heard of are prepared, selected and served."""

import pytest

from tests.support import toy
from tests.support.images import pixels, png
from tests.support.servers import Server, alive


@pytest.mark.slow
def test_a_toy_format_is_served_by_the_engine_that_earns_it(tmp_path):
    rivals = {"alone": None, "agreeing": "agrees", "wrong": "is wrong", "crashing": "crashes"}
    rivals["untimeable"] = "takes only probes"
    for tag, rival in rivals.items():
        toy.write(tmp_path / tag, 5, rival=rival)
    toy.write(tmp_path / "named", 5, "engine: tensorflow")
    with Server(tmp_path, env=toy.ENVIRONMENT | {"TAGSERVE_DISABLE": "ray-tuning"}) as server:
        # One server does for this switch too: Ray keeps the process that tuning would end.
        assert any("log_monitor" in " ".join(each.cmdline()) for each in alive(server.family()))
        about = server.client.models()
        assert [(about[tag]["format"], about[tag]["engine"]) for tag in rivals] == [
            ("Toy", engine) for engine in ("toy", "rival", "toy", "toy", "toy")
        ]
        assert "the answers of Rival differ" in about["wrong"]["engine_reason"]
        assert "crashed" in about["crashing"]["engine_reason"]
        assert "TensorFlow does not run this format" in about["named"]["reason"]
        for tag in rivals:
            answers = server.client[tag].predict_many(map(png, range(3)))
            assert [each.outputs["output_0"].item() for each in answers] == pytest.approx(
                [5 + pixels(seed).mean() / 255 for seed in range(3)]
            )
