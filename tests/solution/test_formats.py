"""Files of every saved format, against the values that the release that wrote them returned.

Never regenerate the fixtures: they stand for what users have saved.
"""

import json
import zipfile

import keras
import numpy as np
import pytest
from packaging.version import Version

import highdim_tf as hd
from highdim_tf._core import archive
from highdim_tf._solution.storage import MANIFEST, MODEL
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::highdim_tf.CoverageWarning")


def fixtures(suffix):
    paths = sorted((ROOT / "tests" / "fixtures").glob(f"format*/*{suffix}"))
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}-{p.stem}")


def recorded(path):
    with np.load(path.with_name("reads.npz")) as reads:
        return {k.split(".")[1]: reads[k] for k in reads if k.split(".")[0] == path.stem}


def assert_close(actual, expected):
    """Assert equality up to rounding, relative to the largest entry."""
    rtol = 1e-12 if expected.dtype == np.float64 else 2e-5
    np.testing.assert_allclose(actual, expected, rtol=0, atol=rtol * np.abs(expected).max())


@fixtures(".hdtf")
def test_saved_solution_loads_completely_and_saves_again(path, tmp_path):
    reads = recorded(path)
    hd.load(path).save(tmp_path / "again")
    solution = hd.load(tmp_path / "again")
    assert [solution.value, solution.error] == list(reads["answer"])
    np.testing.assert_array_equal(solution.ts, reads["ts"])
    if path.stem == "picard":
        assert solution.losses == solution.networks == []
        return
    x, parameters = reads["x"], {"rate": 0.3} if path.stem == "parameters" else {}
    methods = {"u": solution, "gradient": solution.gradient, "covers": solution.covers}
    for name, method in (methods | {"exercise": solution.exercise}).items():
        if name in reads:
            actual = np.stack([method(t, x, **parameters) for t in reads["t"]])
            assert actual.dtype == reads[name].dtype
            assert_close(actual * 1.0, reads[name] * 1.0)
    np.testing.assert_array_equal(
        [solution.us, solution.us_error], [reads["us"], reads["us_error"]]
    )
    assert len(solution.losses) == len(solution.ts)
    np.testing.assert_array_equal(np.concatenate(solution.losses), reads["losses"])
    state = np.c_[x, np.full((len(x), len(parameters)), 0.3, x.dtype)]
    assert_close(solution.networks[1](state), reads["networks"][0])


@fixtures(".keras")
def test_keras_file_with_a_step_network_opens_trains_and_saves_again(path, tmp_path):
    written_by = json.loads(archive.unpack_zip(path.read_bytes())["metadata.json"])["keras_version"]
    if Version(keras.__version__) < Version(written_by):
        pytest.skip("Keras does not open the files of its later releases.")
    reads, model = recorded(path), keras.models.load_model(path)
    assert int(model.optimizer.iterations) == 2
    model.save(tmp_path / "again.keras")
    assert_close(keras.models.load_model(tmp_path / "again.keras")(reads["x"]), reads["keras"])
    if path.stem == "deep_layers":
        before = model.layers[1](reads["x"])
        model.train_on_batch(reads["x"], reads["x"][:, 0])
        assert np.abs(model.layers[1](reads["x"]) - before).max() > 1e-4


@pytest.fixture
def edited(bump, tmp_path):
    """Load the bump's file after a change to its manifest, its layers or its arrays."""

    def load(change):
        bump.save(tmp_path / "file")
        with zipfile.ZipFile(tmp_path / "file") as file:
            manifest, arrays = json.loads(file.read(MANIFEST)), file.read(MODEL)
        arrays = archive.unpack_arrays(arrays)
        layers = json.loads(arrays["layers"].tobytes())
        change(manifest, layers, arrays)
        arrays["layers"] = np.frombuffer(json.dumps(layers).encode(), np.uint8)
        members = {MANIFEST: json.dumps(manifest).encode(), MODEL: archive.pack_arrays(arrays)}
        (tmp_path / "file").write_bytes(archive.pack_zip(members))
        return hd.load(tmp_path / "file")

    return load


def test_extra_results_are_ignored_and_missing_ones_take_their_defaults(bump, edited):
    def change(manifest, layers, arrays):
        manifest["from_the_future"] = arrays["diagnostics/from_the_future"] = 1
        del layers["truncation_radius"], arrays["diagnostics/scatter"]

    assert edited(change)(0.5) == bump(0.5)


@pytest.mark.parametrize("change", [{"layer": "Lambda"}, {"temperature": 2}])
def test_layer_that_would_change_u_is_never_ignored(edited, change):
    with pytest.raises(ValueError, match=r"holds the layer (Lambda|Link.temperature).*Upgrade"):
        edited(lambda manifest, layers, arrays: layers["link"].update(change))
