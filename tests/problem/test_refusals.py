"""Requests that are rejected before any work."""

import numpy as np
import pytest
import tensorflow as tf

import highdim_tf as hd
from tests.support import growing_bump


@pytest.mark.parametrize("name", ["solve", "estimate", "simulate"])
def test_entry_points_reject_graph_mode(name):
    arguments = (growing_bump(), None)
    with pytest.raises(RuntimeError, match=f"{name} cannot run inside tf.function"):
        tf.function(lambda: getattr(hd, name)(*arguments))()


@pytest.mark.parametrize(("size", "dim"), [(20_000, 3), (1000, 50_000)])
def test_oversized_control_is_rejected(size, dim):
    with pytest.raises(ValueError, match=f"control has {size:,} entries.*limit is 25,000,000"):
        growing_bump(dim, control=hd.Control(-np.ones(size), np.ones(size)))
