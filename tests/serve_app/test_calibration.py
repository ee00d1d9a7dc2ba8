import numpy as np
import pytest

from deployments.contract.settings_file import merge_settings, read_settings
from serve_app.calibration.ranking import RecipeOption, RecipeScore, rank
from serve_app.calibration.run import REPLACED
from serve_app.offline.editing import edited


def ranked(rows, batch_norm=True, labelled=False):
    """Rows of (scaling, colour, deviation at the batch norm, mean log-likelihood)."""
    random = np.random.default_rng(0)
    measurements = [
        RecipeScore(
            RecipeOption(scaling, f"{scaling} {colour}", {}),
            np.stack([np.zeros((40, 4)), (deviation * random.uniform(0.9, 1.1, (40, 4))) ** 2], axis=1),
            likelihood + random.normal(0, 0.1, 40),
        )
        for scaling, colour, deviation, likelihood in rows
    ]
    order = rank(measurements, (np.zeros(4), np.ones(4)) if batch_norm else None, labelled)
    return order[0].candidate.name, [each.candidate.name for each in order if each.tied]


ROWS = [("large", "rgb", 200, -0.01), ("right", "bgr", 1.2, -2), ("right", "rgb", 1.3, -1)]


def test_the_batch_norm_picks_the_scale_and_likelihood_the_colours():
    assert ranked(ROWS) == ("right rgb", [])


def test_photos_that_cannot_tell_say_so():
    assert len(ranked([("right", "rgb", 1.2, -1), ("right", "bgr", 1.2, -1)])[1]) == 1
    assert ranked(ROWS, batch_norm=False)[1]  # confidence alone is no evidence for a scale
    assert ranked(ROWS, batch_norm=False, labelled=True) == ("large rgb", [])


@pytest.mark.parametrize(
    "before",
    [
        "# mine\ngpu: 0.5 # half",
        "# mine\nimage:\ngpu: 0.5 # half\n",
        "# mine\nimage: {scale: 0..255, size: [8, 8], std: 2}\ngpu: 0.5 # half\n",
        "# mine\r\nimage:\r\n    mean:\r\n      - 1\r\n      - 2\r\n    size: [8, 8]\r\n    scale: 0..255\r\ngpu: 0.5 # half\r\n",
    ],
)
def test_writing_a_recipe_keeps_the_rest_of_the_file(before):
    after = edited(before.encode(), "m.yaml", "image", {"scale": "-1..1", "color": "bgr"}, REPLACED)
    image = merge_settings(read_settings(after, "m.yaml")).image.model_dump(exclude_none=True)
    assert image == {"scale": "-1..1", "color": "bgr"} | ({"size": (8, 8)} if "size" in before else {})
    assert b"# mine" in after and b"gpu: 0.5 # half" in after and (b"\r\n" in after) == ("\r\n" in before)
