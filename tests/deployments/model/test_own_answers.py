"""Whatever hooks and engines do with one item, every other caller gets their own answer."""

import itertools
import math
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from deployments.contract.errors import TagserveError
from deployments.contract.manifest import Endpoint, Manifest, Readout, Recipe
from deployments.contract.request import Item, ItemResult
from deployments.contract.signature import Signature, TensorSpec
from deployments.engines.base import Executor
from deployments.model.runner import Feed, Runner
from deployments.snapshots.hooks import Hooks

REUSED = itertools.cycle([np.zeros(2, np.float32), np.zeros(2, np.float32)])

# An item's number travels in column 0 of its rows, and what is to become of it in column 1.
HARMLESS = {
    "plain": lambda row: row,
    "with its batch axis": lambda row: row[None],
    "in one of two arrays": lambda row: np.copyto(array := next(REUSED), row) or array,
    "wider": lambda row: np.append(row, 0),
}
BAD_HOOKS = {
    "two rows": lambda row: np.stack([row, row]),
    "five rows": lambda row: np.stack([row] * 5),
    "no rows": lambda row: row[None][:0],
    "ragged": lambda row: [row, row[:1]],
    "nothing": lambda row: None,
    "raises": lambda row: 1 / 0,
}
BAD_ENGINES = ["adds a row", "drops a row", "rejects", "crashes", "never fits", "postprocess raises"]
FATES = [*HARMLESS, *BAD_HOOKS, *BAD_ENGINES]


def preprocess(image):
    row = np.float32(image.getpixel((0, 0))[:2])
    return (HARMLESS | BAD_HOOKS).get(FATES[int(row[1])], HARMLESS["plain"])(row)


def postprocess(outputs):
    assert FATES[int(outputs["y"][1])] != "postprocess raises"
    return {"number": outputs["y"][0]}


class OddEngine(Executor):
    def __init__(self, most_rows, few_sizes):
        self.most_rows, self.tunes_each_shape = most_rows, few_sizes

    def run(self, signature, inputs, pixels=False):
        x = inputs["x"]
        fates = {FATES[int(fate)] for fate in x[:, 1]}
        if len(x) > self.most_rows or "never fits" in fates:
            raise MemoryError
        if "rejects" in fates:
            raise TagserveError("bad_tensor", "No.")
        if "crashes" in fates:
            raise KeyError("y")
        if "adds a row" in fates:
            return {"y": np.concatenate([x[:1], x])}
        return {"y": x[1:] if "drops a row" in fates else x}


def runner_for(chance, hooks=sys.modules[__name__]):
    fixed = chance.choice([None, None, 1, 4])
    spec = TensorSpec(dtype="float32", shape=(None, None), graph_name="x")
    signature = Signature(
        inputs={"x": spec},
        outputs={"y": spec},
        why_unbatched="fixed" if fixed else None,
        fixed_rows=fixed,
        rowwise=True,
        row_outputs=("y",),
    )
    recipe = Recipe(input="x", feed="hook", resize="none")
    endpoint = Endpoint(signature=signature, recipe=recipe, readout=Readout(kind="hook"))
    manifest = Manifest(format="", saved_by=None, endpoints={"s": endpoint}, default_signature="s")
    engine = OddEngine(fixed or chance.choice([1, 3, 100]), chance.random() < 0.5)
    return Runner(manifest, engine, Hooks.of(hooks), chance.choice([1, 4, 32]), math.inf)


@pytest.mark.parametrize("seed", range(4))
def test_each_item_gets_its_own_answer_or_its_own_error(seed):
    chance = random.Random(seed)
    for _ in range(100):
        runner, items, expected = runner_for(chance), [], []
        for number in range(chance.randint(1, 20)):
            fate, rows = chance.choice(FATES if chance.random() < 0.3 else list(HARMLESS)), 1
            if fate in BAD_HOOKS or chance.random() < 0.7:
                payload = np.uint8([[[number, FATES.index(fate), 0]]])
            else:
                payload = {"x": np.float32([[number, FATES.index(fate)]] * (rows := chance.randint(1, 7)))}
            items.append(Item("s", payload, 1, False, rows, 0))
            expected.append([{"number": number}] * rows if fate in HARMLESS else None)

        feeds = [runner.decode(item) for item in items]
        ran = iter(runner.run([feed for feed in feeds if isinstance(feed, Feed)]))
        outcomes = [next(ran) if isinstance(feed, Feed) else feed for feed in feeds]
        assert [each.predictions if isinstance(each, ItemResult) else None for each in outcomes] == expected


def test_hooks_that_reuse_one_object_mix_nobody_up_on_many_threads():
    array, reply = np.zeros(2, np.float32), {}

    def fill_array(image):
        array[0] = image.getpixel((0, 0))[0]
        time.sleep(0.001)  # so that another thread gets in
        return array

    def fill_reply(outputs):
        reply["number"] = outputs["y"][0]
        time.sleep(0.001)
        return reply

    runner = runner_for(random.Random(0), SimpleNamespace(preprocess=fill_array, postprocess=fill_reply))
    items = [Item("s", np.uint8([[[number, 0, 0]]]), 1, False, 1, 0) for number in range(100)]
    with ThreadPoolExecutor(8) as pool:
        assert [each.predictions for each in pool.map(runner.answer, items)] == [
            [{"number": n}] for n in range(100)
        ]
