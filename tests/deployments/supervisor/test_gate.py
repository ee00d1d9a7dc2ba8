"""The gate and the canary, one story at a time, against a simulated server."""

import asyncio
import functools
import re

import pytest

from deployments.supervisor.lifecycle import TRANSITIONS, Life
from serve_app.shipping.folder import TagFolder
from tests.support.data import ROOT
from tests.support.histories import PIPELINE, History

LAX = "evaluation: {photos: holdout, min_accuracy: 0}"


def story(test):
    """Gives a test a server on which version 1, which scores 100%, has passed a gate."""

    async def run(place, **arguments):
        (team := History(place)).train(1, 1)
        team.set_gate(max_drop=0.01)
        assert await team.rest() == {1: 1}
        await test(team, **arguments)

    @functools.wraps(test)
    def wrapper(team, **arguments):
        asyncio.run(run(team, **arguments))

    return wrapper


@pytest.fixture
def team(tmp_path):
    return tmp_path


async def stays_with_version_1(team, seconds=30):
    def check():
        assert team.entry.traffic.keys() <= {1}

    assert (await team.rest(seconds, check)).keys() == {1}


@story
async def test_with_no_verdicts_versions_are_judged_oldest_first(team):
    for version, accuracy in {2: 0.33, 3: 0.33, 4: 1, 5: 0.33}.items():
        team.train(version, accuracy)
    team.new_server()
    answered = set()
    assert await team.rest(after_tick=lambda: answered.update(team.entry.traffic)) == {4: 1} and answered == {
        4
    }
    found = {each.version: (each.passed, each.baseline_version) for each in team.entry.unstored}
    assert found == {1: (True, None), 2: (False, 1), 3: (False, 1), 4: (True, 1), 5: (False, 4)}


@story
async def test_stored_verdicts_need_no_photos_and_a_damaged_one_is_reached_again(team):
    team.train(2, 0.33)
    await team.rest()
    team.store_verdicts()
    team.remove("pets/holdout")
    team.new_server()
    await stays_with_version_1(team)
    assert "33.00%" in team.status(2).reason and not team.entry.unstored
    team.write(f"pets/.verdicts/{team.status(2).verdict.digest}.json", "{")
    team.new_server()
    await stays_with_version_1(team)
    assert "The folder 'holdout' can't be read" in team.status(2).reason


@pytest.mark.parametrize("mishap", ["damaged", "missing", "another kind"])
@story
async def test_no_baseline_is_no_pass_and_the_advice_mends_it(team, mishap):
    team.train(
        1,
        1,
        **{"damaged": {"fate": "fails to prepare"}, "missing": {}, "another kind": {"kind": "text"}}[mishap],
    )
    if mishap == "missing":
        team.configure(versions={"traffic": {1: 100}})
        team.remove("pets/1")
    team.train(2, 0.95)
    team.new_server()
    await team.rest()
    assert 2 not in team.entry.routes and team.status(2).reason.endswith("such as `min_accuracy: 0.9`.")
    team.set_gate(min_accuracy=0.9)
    await team.rest()
    assert 2 in team.entry.routes


@story
async def test_a_stored_score_stands_in_for_a_baseline_that_has_gone(team):
    team.store_verdicts()
    team.remove("pets/1")
    team.train(2, 0.33)
    team.train(3, 1)
    team.new_server()
    assert await team.rest() == {3: 1}
    assert {(each.version, each.passed, each.baseline_accuracy) for each in team.entry.unstored} == {
        (2, False, 1),
        (3, True, 1),
    }


@pytest.mark.parametrize("new", [3, 2], ids=["damaged", "overwritten"])
@story
async def test_a_stored_score_keeps_the_bar_up_when_its_files_are_lost(team, new):
    team.train(1, 0.33)
    team.train(2, 0.95)
    team.new_server()
    await team.rest()
    team.store_verdicts()
    team.train(2, fate="fails to prepare")
    team.train(new, 0.8)
    team.new_server()
    await stays_with_version_1(team)
    assert "against 95.00% for version 2" in team.status(new).reason


@story
async def test_a_version_s_own_settings_can_t_weaken_the_gate(team):
    team.train(2, 0.33)
    team.write("pets/2/model.yaml", LAX)
    await stays_with_version_1(team)
    assert "`evaluation` has no effect" in team.status(2).warnings[0]


@pytest.mark.parametrize(
    ("file", "photos"),
    [
        ("pets.yaml", "holdout"),
        ("pets.yaml", "pets/holdout"),
        ("pets/pets.yaml", "holdout"),
        ("pets/1/model.yaml", "holdout"),
    ],
)
@story
async def test_a_gate_in_the_wrong_file_still_holds(team, file, photos):
    team.remove("pets/model.yaml")
    team.write(file, f"evaluation: {{photos: {photos}, max_drop: 0.01}}")
    team.train(2, 0.33)
    team.write("pets/2/model.yaml", LAX)
    team.new_server()
    await stays_with_version_1(team)
    assert f"The gate is in {file}," in team.status(1).warnings[-1]
    team.write(file, f"evaluation: {{photos: {photos}, max_dorp: 0.01}}")
    await stays_with_version_1(team)
    assert "max_dorp" in team.entry.reason


@pytest.mark.parametrize(
    "held_by", [{}, {"evaluation": None, "versions": {"traffic": {1: 100}}}], ids=["gate", "weights"]
)
@story
async def test_settings_that_vanish_for_a_moment_or_are_empty_let_nothing_in(team, held_by):
    team.configure(**held_by)
    team.train(2, 0.33)
    await team.rest()
    team.remove("pets/model.yaml")
    await stays_with_version_1(team, 10)
    team.write("pets/model.yaml", "")
    await stays_with_version_1(team)
    team.new_server()
    assert await team.rest() == {} and "model.yaml is empty" in team.entry.reason
    team.configure()
    await stays_with_version_1(team)


@pytest.mark.parametrize("image", [None, {"scale": "0..1"}], ids=["the same revision", "another revision"])
@pytest.mark.parametrize("traits", [{}, {"kind": "text"}], ids=["stopped", "never compared"])
@story
async def test_what_got_in_while_the_gate_was_away_goes_when_it_returns(team, image, traits):
    team.configure(image=image)
    team.train(2, 0.33, **traits)
    await team.rest()
    team.remove("pets/model.yaml")
    assert await team.rest(30) == {2: 1}
    team.configure()
    for _ in range(2):  # for the change to settle
        await team.tick()
    await stays_with_version_1(team)


@story
async def test_a_pass_stands_and_new_file_times_erase_no_verdict(team):
    team.train(2, 0.33)
    await team.rest()
    verdicts = team.entry.unstored
    team.remove("pets/holdout")
    team.touch_everything()
    await stays_with_version_1(team)
    assert (team.status(1).verdict, team.status(2).verdict) == verdicts
    team.relabel(0.5)
    team.set_gate(min_accuracy=1)
    team.new_server(cache=True)
    await stays_with_version_1(team)


@story
async def test_a_model_that_served_before_there_was_a_gate_has_passed(team):
    team.set_gate()
    team.configure(versions={"serve": "latest"})
    team.train(2, 0.5)
    await team.rest()
    team.set_gate(min_accuracy=0.9)
    assert await team.rest() == {2: 1} and "serving before" in team.status(2).verdict.summary


@story
async def test_a_model_that_served_before_the_gate_keeps_the_score_that_it_had_as_a_baseline(team):
    team.set_gate()
    team.train(1, 0.9)
    await team.rest()
    team.set_gate(max_drop=0.01)
    await team.rest()
    team.train(2, 0.33)
    await stays_with_version_1(team)
    TagFolder(str(team.root), "pets").store_verdicts(
        each.verdict.model_dump() for each in team.entry.versions
    )
    team.train(1, 0.33)
    team.new_server()
    assert await team.rest() == {}
    assert "against 90.00% for version 1 before its files" in team.status(1).reason


@story
async def test_stopped_versions_are_not_judged_for_ever_behind_a_stopped_main_one(team):
    team.store_verdicts()
    for version in (1, 2, 3):
        team.train(version, 0.33)
    team.configure(versions={"traffic": {1: 100}})
    team.new_server()
    assert await team.rest() == {} and "against 100.00% for version 1" in team.status(3).reason


@story
async def test_earlier_files_that_answer_no_photos_are_no_baseline(team):
    team.set_gate()
    team.train(1, photos=False)
    team.new_server()
    await team.rest()
    team.set_gate(max_drop=0.01)
    await team.rest()
    team.train(1, 0.9)
    assert await team.rest() == {1: 1} and team.entry.routes[1].manifest.answers_photos


@story
async def test_a_version_that_only_stood_by_is_judged_when_a_gate_is_added(team):
    team.configure(evaluation=None, versions={"traffic": {1: 100}})
    team.train(2, 0.33)
    await team.rest()
    team.set_gate(max_drop=0.01)
    await stays_with_version_1(team)
    assert "The gate stopped it" in team.status(2).reason


@story
async def test_a_refusal_ends_when_the_photos_are_corrected(team):
    team.set_gate(min_accuracy=0.9)
    team.relabel(0.17)
    team.train(2, 0.97)
    await stays_with_version_1(team)
    assert "80.00%" in team.status(2).reason
    team.store_verdicts()
    team.relabel(0)
    assert await team.rest() == {2: 1} and "97.00%" in team.status(2).verdict.summary
    team.new_server()

    def never_stopped():
        assert all(each.state != "failed" for each in team.entry.versions)

    assert await team.rest(after_tick=never_stopped) == {2: 1}


@story
async def test_the_lines_that_a_refusal_ends_with_let_it_pass(team):
    team.set_gate(min_accuracy=0.9, max_drop=0.01)
    team.train(2, 0.33)
    await team.rest()
    team.set_gate(
        **{key: float(each) for key, each in re.findall(r"`(\w+): ([\d.]+)`", team.status(2).reason)}
    )
    assert await team.rest() == {2: 1} and team.status(2).verdict.max_drop == 0.67


@pytest.mark.parametrize("versions", [None, {"traffic": {1: 99, 2: 1}}], ids=["latest", "canary"])
@pytest.mark.parametrize("inner", [False, True], ids=["direct", "through a pipeline"])
@story
async def test_a_version_that_would_break_a_pipeline_takes_no_traffic(team, versions, inner):
    team.write("inner.yaml", "steps: [{model: pets}]")
    team.write("sorter.yaml", PIPELINE.replace("pets", "inner" if inner else "pets"))
    await team.rest()
    team.train(2, 1, label="kitten")
    team.configure(versions=versions)
    for _ in ("running", "restarted"):
        await stays_with_version_1(team)
        assert team.table.models["sorter"].state == "ready"
        assert "break step 2 of the pipeline sorter" in team.status(2).objection
        team.new_server()
    if not inner:
        team.write("sorter.yaml", PIPELINE.replace("{model: pets}", "{model: pets, version: 1}"))
        assert 2 in await team.rest() and team.table.models["sorter"].state == "ready"


@story
async def test_a_model_and_its_pipeline_change_their_labels_as_the_manual_says(team):
    def keeps_answering():
        assert team.table.models["sorter"].state == "ready"

    team.write("sorter.yaml", PIPELINE)
    await team.rest()
    team.train(2, 1, label="kitten")
    assert await team.rest(after_tick=keeps_answering) == {1: 1}
    for step in ("pets, version: 2", "pets"):
        team.write("sorter.yaml", PIPELINE.replace("cat", "kitten").replace("pets", step))
        assert await team.rest(after_tick=keeps_answering) == {2: 1}


@story
async def test_a_pipeline_is_safe_after_a_bad_edit_and_from_many_unfit_versions(team):
    team.write("sorter.yaml", PIPELINE)
    await team.rest()
    team.write("sorter.yaml", PIPELINE.replace("cat", "[cat, dgo]"))
    await team.rest()
    for version in range(2, 8):
        team.train(version, 1, label="kitten")
        await stays_with_version_1(team)
    team.write("sorter.yaml", PIPELINE)
    for _ in ("running", "restarted"):
        await stays_with_version_1(team)
        assert {team.apps[each].placement.name for each in team.running()} == {
            "pets v1",
            "pets v7",
            "sorter v1",
        }
        team.new_server()


@story
async def test_a_label_does_not_move_to_a_version_that_would_break_a_pipeline(team):
    team.configure(versions={"labels": {"stable": 1}})
    team.write("sorter.yaml", PIPELINE.replace("pets", "pets, version_label: stable"))
    team.train(2, 1, label="kitten")
    assert await team.rest() == {2: 1}
    for version, holder in ((2, 1), (3, 3)):
        team.configure(versions={"labels": {"stable": version}})
        assert await team.rest() == {version: 1} and team.entry.version_labels == {"stable": holder}
        assert team.table.models["sorter"].state == "ready" and bool(team.status(version).objection) == (
            holder == 1
        )
        team.train(3, 1)


@story
async def test_a_new_pipeline_that_does_not_fit_rolls_no_model_back(team):
    team.train(2, 1, label="kitten")
    await team.rest()
    team.write("sorter.yaml", PIPELINE)
    assert await team.rest() == {2: 1} and team.table.models["sorter"].state == "failed"


@story
async def test_a_version_that_can_t_answer_photos_takes_no_traffic_unless_it_is_listed(team):
    team.set_gate()
    team.configure(versions={"serve": "latest"})
    for version in (2, 3):
        team.train(version, photos=False)
    for _ in ("running", "restarted"):
        await stays_with_version_1(team)
        assert team.status(3).objection.endswith("`versions: {serve: [3]}`.")
        team.new_server()
    team.configure(versions={"serve": [3]})
    assert await team.rest() == {3: 1}


@story
async def test_a_shadow_on_a_stopped_version_says_so(team):
    team.train(2, 0.33)
    team.configure(versions={"shadow": 2})
    await stays_with_version_1(team)
    assert team.status(2).reason.startswith("It is the shadow, but gets no copies. The gate stopped it")


def test_a_move_that_is_not_in_the_table_is_refused():
    life = Life()
    with pytest.raises(RuntimeError, match="'cleared' can't happen to a revision that is preparing"):
        life.move("cleared", 0)
    with pytest.raises(AttributeError):
        life.state = "ready"


def test_the_manual_has_the_table_of_transitions():
    rows = re.findall(
        r"(?m)^\| `(\w+)` \| ([^|]+) \| `(\w+)` \|", (ROOT / "docs/architecture.md").read_text()
    )
    under_review = "`blocked`, `stuck`, `queued`, `starting`, `evaluating`, `ready`, `idle`, `displaced`"
    found = {
        event: (tuple(re.findall(r"`(\w+)`", sources.replace("Under review", under_review))), target)
        for event, sources, target in rows
    }
    assert found == TRANSITIONS
