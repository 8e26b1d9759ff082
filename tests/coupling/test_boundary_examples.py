"""The examples of docs/boundaries.md that the page states without solving them."""

import re

import numpy as np
import pytest

from tests.support import ROOT, solve

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def examples():
    text, names = (ROOT / "docs" / "boundaries.md").read_text("utf-8"), {}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)), names)
    return names


@pytest.mark.parametrize(
    ("name", "rtol", "expected", "atol"),
    [
        ("cooling", 1e-2, 0.5839, 0.01),
        ("ring", 1e-2, 0.23, 0.003),
        ("asian", 2e-2, 7.4342, 0.2),
        ("note", 1e-2, 0.915, 0.015),
        ("committor", 1e-2, 2 / 3, 0.01),
        ("habitat", 2e-2, 0.855, 0.03),
    ],
)
def test_example_has_its_reference_value(examples, name, rtol, expected, atol):
    assert solve(examples[name], rtol=rtol).value == pytest.approx(expected, abs=atol)


def test_density_has_its_mass_and_mean(examples):
    mass, mean = examples["compute_mass_and_mean"](solve(examples["density"], rtol=2e-2))
    assert mass == pytest.approx(np.exp(-0.5), abs=0.02)
    assert mean == pytest.approx(np.sqrt(np.pi) / 2, abs=0.05)
