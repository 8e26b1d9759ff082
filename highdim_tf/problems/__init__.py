"""Published equations as ready problems, with their reference values.

>>> from highdim_tf import problems
>>> problem = problems.hjb(dim=1000)
>>> round(problems.reference("hjb", dim=1000).value, 5)
6.90626
"""

from highdim_tf.problems._catalogue import get, names
from highdim_tf.problems._finance import default_risk, different_rates
from highdim_tf.problems._nonlocal import (
    fisher_kpp,
    nonlocal_allen_cahn,
    nonlocal_competition,
    nonlocal_sine_gordon,
    replicator_mutator,
    strong_competition,
)
from highdim_tf.problems._references import Reference, reference
from highdim_tf.problems._semilinear import (
    allen_cahn,
    allen_cahn_arctan,
    burgers_type,
    hjb,
    hjb_10,
    hjb_20,
    reaction_diffusion,
    semilinear_heat,
    sine_gordon,
)

__all__ = [
    "Reference",
    "allen_cahn",
    "allen_cahn_arctan",
    "burgers_type",
    "default_risk",
    "different_rates",
    "fisher_kpp",
    "get",
    "hjb",
    "hjb_10",
    "hjb_20",
    "names",
    "nonlocal_allen_cahn",
    "nonlocal_competition",
    "nonlocal_sine_gordon",
    "reaction_diffusion",
    "reference",
    "replicator_mutator",
    "semilinear_heat",
    "sine_gordon",
    "strong_competition",
]
