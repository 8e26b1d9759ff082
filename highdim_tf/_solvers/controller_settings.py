"""The tuning constants of the adaptive controller.

A refinement is named after the component of `ErrorParts` that it reduces: "time_step" halves the
steps, "fit" enlarges the model, and "draws" takes more draws of y. "Target" is the target error.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType


@dataclass(frozen=True)
class ControllerSettings:
    # Refinements beyond these limits would exceed any budget.
    max_draws: int = 200
    max_halvings: int = 7
    # The factor by which one refinement multiplies the work of an attempt.
    cost_factors: Mapping[str, float] = MappingProxyType(
        {"time_step": 2.0, "fit": 2.3, "draws": 2.5}
    )
    # Fractions of the remaining work: for a refinement or the network's first training, for a last
    # refinement without which sampling cannot meet the target, and for a variance trial.
    refinement_work_fraction: float = 0.6
    final_work_fraction: float = 1.2
    trial_work_fraction: float = 0.1

    # A bias above this fraction of the target leaves no room for the sampling error.
    max_bias_fraction: float = 0.85
    # A bias above this fraction is removed if it costs more sampling than `refit_multiple` setups.
    costly_bias_fraction: float = 0.35
    refit_multiple: float = 3
    # A bias below this fraction of the sampling error is too uncertain to act on, until the
    # sampling work reaches `certainty_multiple` setups.
    uncertain_bias_fraction: float = 0.4
    certainty_multiple: float = 2
    # A bias component is refined above this fraction of the target that pinned components leave.
    large_component_fraction: float = 0.17
    # Steps are halved twice if one halving would leave this multiple of the target.
    double_halving_multiple: float = 2
    # If user settings pin a bias, the target is at least this multiple of it, plus up to
    # `pinned_noise_fraction` of it for the standard error of its estimate.
    pinned_bias_margin: float = 1.08
    pinned_noise_fraction: float = 0.3
    # An attempt is usable if its bias is below this fraction of the answer.
    usable_bias_fraction: float = 0.1

    # The sampling error need not fall below these fractions of a bias that meets the target, and
    # of one that exceeds it.
    noise_floor_within_target: float = 0.05
    noise_floor_beyond_target: float = 0.25
    # The forecast for a new attempt has this margin, and aims at this fraction of the target.
    restart_margin: float = 1.3
    restart_target_fraction: float = 0.75
    # A round of sampling adds between these multiples of the sampling work so far. A noisy bias
    # estimate overstates the required work, so that is approached in stages.
    min_growth: float = 0.25
    max_growth: float = 3

    # A variance trial is a refinement that is meant to reduce the sampling work. Its work ratio is
    # that work after it over that before. These are the ratios expected before any trial.
    initial_work_ratios: Mapping[str, float] = MappingProxyType(
        {"time_step": 0.6, "fit": 0.65, "draws": 0.45}
    )
    # A trial runs only if its expected ratio is below the maximum. None is expected to beat the
    # minimum.
    max_work_ratio: float = 0.9
    min_work_ratio: float = 0.4
    # A trial that exceeds this ratio and reduces no bias is reverted.
    revert_work_ratio: float = 1.4
    # After a halving that is kept, the next is expected to reach at least this ratio: a bias of
    # the longer steps would show only after most of the paths, and waste them.
    halving_work_ratio: float = 0.7

    # The network replaces least squares if, from `stall_size` on, a larger fit leaves
    # `stall_fraction` of the fit error; if a controlled fit's error is `off_policy_fraction` of the
    # answer; or if sampling would cost `training_multiple` times the network's training.
    stall_size: int = 2
    stall_fraction: float = 0.6
    off_policy_fraction: float = 0.5
    training_multiple: float = 4
    # The network's steps are halved as a precaution before sampling grows by this factor.
    regrid_multiple: float = 6
    # Least squares replaces a network whose forecast error is this many times larger. The factor
    # halves with each size.
    network_error_multiple: float = 4
    # Over a region, each size divides the network's error by this ratio, and it is trained to this
    # fraction of the target. Its training adapts to the budget, and serves any grid.
    network_error_ratio: float = 1.6
    region_error_fraction: float = 0.6
    network_cost_factors: Mapping[str, float] = MappingProxyType({"time_step": 1.1, "fit": 1.7})


SETTINGS = ControllerSettings()
