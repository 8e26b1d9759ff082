import gc
import os

import matplotlib
import pytest
import tensorflow as tf

from highdim_tf._estimation.point import PointEstimator
from tests.support import growing_bump, solve

matplotlib.use("Agg")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
# Each worker has one core. Subprocesses inherit this, and so sum in the same order.
os.environ["TF_NUM_INTRAOP_THREADS"] = "1"


def pytest_collection_finish():
    """Exclude imported objects from the many garbage collections that tracing triggers."""
    gc.freeze()


@pytest.fixture
def estimators(monkeypatch):
    recorded, add = [], PointEstimator._add_batch
    monkeypatch.setattr(PointEstimator, "_add_batch", lambda *a: (recorded.append(a[0]), add(*a)))
    return recorded


@pytest.fixture(scope="session")
def bump():
    return solve(growing_bump())
