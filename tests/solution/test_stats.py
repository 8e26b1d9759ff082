"""`solution.stats` names the methods that ran and the reason for each decision."""

import dataclasses
import json
import pickle
from typing import get_args

import keras
import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from highdim_tf._core import archive
from highdim_tf._core.stats import Topic
from highdim_tf._solution.storage import MANIFEST
from tests.support import ROOT, european, growing_bump, norm2, slow, solve, solve_loosely


def get_choices(solution, topic):
    return [each.choice for each in solution.stats.decisions if each.topic == topic]


def test_default_solve_records_its_method(bump, capsys):
    stats = bump.stats
    assert isinstance(stats, hd.SolveStats)
    assert (stats.transform, stats.model, stats.dtype) == ("none", "least_squares", "float32")
    assert stats.paths > 0 and stats.work > 0
    assert all(each.choice and each.reason for each in stats.decisions)
    assert get_choices(bump, "refinement") and get_choices(bump, "termination") == ["converged"]
    assert len(str(stats).splitlines()) == 1 + len(stats.decisions)
    bump.summary()
    assert f"{stats.estimator} estimator, least_squares model" in capsys.readouterr().out
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.paths = 0


def test_stats_survive_files_and_pickles(bump, tmp_path):
    bump.save(tmp_path / "saved")
    assert hd.load(tmp_path / "saved").stats == bump.stats
    assert pickle.loads(pickle.dumps(bump)).stats == bump.stats


def test_load_ignores_stats_fields_of_a_later_release(bump, tmp_path):
    bump.save(path := tmp_path / "saved")
    members = archive.unpack_zip(path.read_bytes())
    manifest = json.loads(members[MANIFEST])
    manifest["stats"]["executor"] = manifest["stats"]["decisions"][0]["executor"] = "xla"
    path.write_bytes(archive.pack_zip(members | {MANIFEST: json.dumps(manifest).encode()}))
    assert hd.load(path).stats == bump.stats


@pytest.mark.parametrize("version", [1, 2, 3])
def test_file_without_stats_opens(version, capsys):
    solution = hd.load(min((ROOT / "tests" / "fixtures").glob(f"format{version}*/*.hdtf")))
    assert solution.stats is None
    solution.summary()
    assert "method" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("solver", "model", "estimator"),
    [
        (hd.MultilevelPicard(), "none", "multilevel_picard"),
        (hd.DeepBSDE(), "deep_bsde", "residual"),
        pytest.param(
            hd.DeepSplitting(maxiters=20), "per_step_networks", "residual", marks=pytest.mark.slow
        ),
    ],
    ids=repr,
)
def test_each_solver_names_its_model(solver, model, estimator):
    stats = solve_loosely(growing_bump(), solver, rtol=0.1, dt=0.5).stats
    assert (stats.model, stats.estimator) == (model, estimator)
    assert stats.steps > 0 and stats.paths > 0


def test_model_free_solve_records_no_model():
    solution = solve(european(lambda x: tf.nn.relu(x[..., 0] - 100)), rtol=1e-2)
    assert (solution.stats.model, solution.stats.estimator) == ("none", "model_free")
    assert get_choices(solution, "model") == ["deferred to the first evaluation"]


def test_resumed_solve_has_the_same_stats(tmp_path):
    def interrupt(epoch, _logs):
        if epoch == 2:
            raise KeyboardInterrupt

    options = {"dt": 0.2, "rtol": 1e-2}
    callback = keras.callbacks.LambdaCallback(on_epoch_end=interrupt)
    with pytest.raises(KeyboardInterrupt):
        solve(growing_bump(), callbacks=[callback], checkpoint_dir=tmp_path, **options)
    expected = solve(growing_bump(), **options).stats
    assert expected.steps == 5
    for _ in ("partial journal", "complete journal"):
        stats = solve(growing_bump(), checkpoint_dir=tmp_path, **options).stats
        assert stats == expected


def test_system_has_stats_for_each_component():
    components = {
        "a": {"g": lambda x: tf.exp(-norm2(x)), "f": lambda a, b: b - a},
        "b": {"g": 1.0, "f": lambda a, b: a - b},
    }
    system = hd.PIDESystem(components, sigma=0.5, x0=[0.3], tspan=(0, 0.5))
    solution = solve(system, rtol=0.05)
    assert list(solution.stats) == ["a", "b"]
    for name, stats in solution.stats.items():
        assert stats is solution[name].stats and stats.model == "least_squares"
        assert get_choices(solution[name], "termination") == ["converged"]


@pytest.mark.parametrize("topic", slow("dtype", "horizon", "transform"))
def test_special_method_records_a_decision(topic):
    changes, expected = {
        "dtype": ({"g": lambda x: tf.cos(x[..., 0] - 1e5), "x0": [1e5]}, "float64"),
        "horizon": ({"f": lambda u: 1 - u, "tspan": (0, np.inf)}, ""),
        "transform": (
            {"g": lambda x: tf.exp(-8 * norm2(x)), "x0_sample": hd.UniformSampling(-1, 1)},
            "log",
        ),
    }[topic]
    solution = solve_loosely(growing_bump(1, **changes), rtol=0.05)
    assert expected in get_choices(solution, topic)[-1]
    assert (solution.stats.transform == "log") == (topic == "transform")
    assert (solution.stats.dtype == "float64") == (topic == "dtype")


def test_reference_lists_every_topic_and_field():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    names = [f'`"{topic}"`' for topic in get_args(Topic.__value__)]
    names += [f"`{field.name}`" for field in dataclasses.fields(hd.SolveStats)]
    assert [name for name in names if name not in text] == []
