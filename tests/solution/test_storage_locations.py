"""Where solutions and checkpoints are written: URLs, links and permissions."""

import stat
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from highdim_tf._core import files
from highdim_tf._runtime.journal import Journal
from tests.support import growing_bump, solve


@pytest.fixture
def url(tmp_path, monkeypatch):
    """Provide an in-memory directory. Nothing may appear in the working directory."""
    monkeypatch.chdir(tmp_path)
    yield f"ram://{tmp_path.name}"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("form", [str, Path])
def test_save_accepts_a_url(bump, url, form):
    for _ in range(2):
        bump.save(form(f"{url}/new/solution.hdtf"))
    assert files.list_recursively(url) == ["new", "new/solution.hdtf"]
    assert hd.load(form(f"{url}/new/solution.hdtf"))(0.5) == bump(0.5)
    with pytest.raises(FileNotFoundError):
        hd.load(f"{url}/missing.hdtf")


@pytest.mark.slow
def test_export_accepts_a_url(bump, url):
    for _ in range(2):
        bump.export(f"{url}/1/")
    assert tf.io.gfile.listdir(url) == ["1"]
    model = tf.saved_model.load(f"{url}/1")
    actual = model.signatures["serving_default"](t=tf.constant(0.5), x=tf.fill([1, 3], 0.3))
    np.testing.assert_allclose(actual["u"], bump(0.5), rtol=1e-5)
    with pytest.raises(ValueError, match="new or empty folder"):
        bump.export(url)


def test_checkpoint_dir_accepts_a_url(url, monkeypatch):
    first = hd.solve(growing_bump(), rtol=0.1, checkpoint_dir=url)
    monkeypatch.setattr(Journal, "write", lambda *_: pytest.fail("A piece was computed again."))
    assert hd.solve(growing_bump(), rtol=0.1, checkpoint_dir=url).value == first.value


@pytest.mark.usefixtures("url")
def test_unknown_file_system_is_rejected(bump):
    def checkpoint(path):
        solve(growing_bump(), checkpoint_dir=path)

    for action in (bump.save, bump.export, hd.load, checkpoint):
        with pytest.raises(ValueError, match="no file system for nosuch://"):
            action("nosuch://folder/name")


def test_saving_over_a_file_keeps_its_links_and_permissions(bump, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    real, link = tmp_path / "real [1]*", tmp_path / "link"
    real.write_bytes(b"old")
    real.chmod(0o640)
    link.symlink_to(real)
    bump.save("~/link")
    assert link.is_symlink()
    assert stat.S_IMODE(real.stat().st_mode) == 0o640
    assert hd.load(f"file://{real}").value == bump.value
    (tmp_path / "export").mkdir(0o700)
    bump.export("~/export")
    assert stat.S_IMODE((tmp_path / "export").stat().st_mode) == 0o700
