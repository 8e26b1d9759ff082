"""The controller's decisions, as pure functions of a `History` of attempts.

`choose_action` picks the cheapest way to reduce the largest component of the error. `Planner`
builds the history from a running solve, and applies the result.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from highdim_tf._fitting.training_plan import STEP_COUNT_RANGE
from highdim_tf._solvers.controller_settings import SETTINGS, ControllerSettings
from highdim_tf._solvers.discretisation import Discretisation
from highdim_tf._solvers.forecast import EstimateSummary


@dataclass(frozen=True)
class AttemptSummary:
    """A snapshot of one fit and its estimate."""

    estimate: EstimateSummary
    discretisation: Discretisation
    # Whether u varies in more directions than the model's features do.
    lacks_features: bool = False
    has_kink: bool = False
    has_log_link: bool = False
    has_pointwise_residual: bool = False


@dataclass(frozen=True)
class GridLimits:
    """The steps of the grid at `halvings=0`, and the largest allowed `halvings`."""

    base_step_count: int
    halving_limit: float

    def allows_halving(self, discretisation: Discretisation, count: int) -> bool:
        return discretisation.halvings + count <= self.halving_limit

    def switch_to_network(self, discretisation: Discretisation) -> Discretisation:
        """Return `discretisation` for the network, with the steps that its training takes anyway.

        They halve the sampling error of an accurate model.
        """
        step_count = self.base_step_count * 2**discretisation.halvings
        count = math.floor(math.log2(max(STEP_COUNT_RANGE[0] / step_count, 1)))
        count *= self.allows_halving(discretisation, count)
        return replace(discretisation.halve_steps(count), trained=True)


@dataclass(frozen=True, kw_only=True)
class History:
    """Everything that the controller's decision depends on."""

    # The latest attempt, and the one before it. They are the same if there is only one.
    latest: AttemptSummary
    previous: AttemptSummary
    attempted: tuple[Discretisation, ...]
    # The expected work ratio of each available variance trial; see `ControllerSettings`.
    work_ratios: Mapping[str, float]
    # The components of the error that user settings keep from being refined.
    pinned_components: tuple[str, ...] = ()
    spent_work: float
    remaining_work: float
    grid_limits: GridLimits
    # From the draws of y to the work of a first training; infinite if the network is unavailable.
    estimate_training_work: Callable[[int], float] = lambda draws: math.inf
    # Whether a gradient term may explain a poor fit, after shorter steps have been tried.
    may_be_off_policy: bool = False
    has_gradient_term: bool = False
    has_hamiltonian: bool = False
    has_named_integrals: bool = False
    is_region: bool = False
    settings: ControllerSettings = SETTINGS

    @property
    def target_error(self) -> float:
        return compute_target_error(self.latest.estimate, self.pinned_components)


@dataclass(frozen=True)
class Action:
    """Fit on `discretisation`, or if that is None, continue to sample."""

    discretisation: Discretisation | None = None
    reason: str = ""
    # The refinement, if its purpose is to reduce the variance; see `assess_variance_trial`.
    variance_trial: str = ""
    # Whether a fixed dt limits the fit error, so that the fit is not to be refined any more.
    pins_fit: bool = False


def compute_target_error(estimate: EstimateSummary, pinned_components: Collection[str]) -> float:
    """Return the target error, raised to just above the bias of `pinned_components`."""
    errors, settings = estimate.significant_errors, estimate.settings
    pinned = sum(getattr(errors, name) for name in pinned_components)
    noise = min(estimate.errors.bias - errors.bias, settings.pinned_noise_fraction * pinned)
    return max(estimate.target_error, settings.pinned_bias_margin * pinned + noise)


def choose_action(history: History) -> Action:
    """Return a refinement if the bias requires one, or if it saves more sampling than it costs."""
    estimate, target_error = history.latest.estimate, history.target_error
    sampling_work = estimate.estimate_sampling_work(target_error)
    if not estimate.needs_bias_reduction(target_error):
        return _reduce_variance(history, sampling_work)
    if estimate.is_bias_uncertain:
        return _regrid_network(history, sampling_work) or Action()
    counts, pins_fit = _count_bias_refinements(history)
    if pins_fit and "fit" not in history.pinned_components:
        history = replace(history, pinned_components=(*history.pinned_components, "fit"))
    action = _reduce_bias(history, counts, target_error) or _reduce_variance(history, sampling_work)
    return replace(action, pins_fit=pins_fit)


def assess_variance_trial(history: History, refinement: str) -> tuple[bool, dict[str, float]]:
    """Return whether to keep the latest attempt, a trial of `refinement`, and new `work_ratios`."""
    old, new, settings = history.previous.estimate, history.latest.estimate, history.settings
    observed = new.work_normalized_variance / max(old.work_normalized_variance, 1e-300)
    ratios, is_draws = dict(history.work_ratios), refinement == "draws"
    if observed < settings.min_work_ratio:
        # The variance that was removed may have masked what the other refinements gain.
        ratios = {name: min(settings.initial_work_ratios[name], ratios[name]) for name in ratios}
    ratios[refinement] = min(max(observed * (2 if is_draws else 1), settings.min_work_ratio), 1)
    # More steps or units also reduce a bias that only the last paths would reveal.
    max_ratio = 1 if is_draws else settings.revert_work_ratio
    old_target = compute_target_error(old, history.pinned_components)
    old_bias, new_bias = old.significant_errors.bias, new.significant_errors.bias
    reduces_bias = 2 * new_bias <= old_bias >= 0.2 * old_target
    if observed > max_ratio and not reduces_bias and new.errors.total > history.target_error:
        return False, ratios
    if refinement == "time_step":
        ratios[refinement] = min(ratios[refinement], settings.halving_work_ratio)
    return True, ratios


def _reduce_bias(history: History, counts: dict[str, int], target_error: float) -> Action | None:
    """Return the network if least squares has stalled, else the affordable part of `counts`."""
    errors, settings = history.latest.estimate.significant_errors, history.settings
    if counts.get("fit") and _has_fit_stalled(history):
        reason = f"least squares has stalled at a fit error of {errors.fit:.2g}"
        if action := _train_network(history, reason):
            return action
    # A pointwise residual needs little work, and the training shortens its schedule to the budget.
    is_pointwise = history.latest.has_pointwise_residual
    fractions = [
        settings.final_work_fraction if is_pointwise else settings.refinement_work_fraction
    ]
    if errors.bias > target_error and history.remaining_work > history.spent_work:
        fractions.append(settings.final_work_fraction)
    for fraction in fractions:
        if discretisation := _refine_within_budget(history, counts, fraction):
            names = " and ".join(name for name, count in counts.items() if count)
            reason = f"the bias {errors.bias:.2g} from {names} is large for the target"
            return Action(discretisation, f"{reason} {target_error:.2g}")
    return None


def _reduce_variance(history: History, sampling_work: float) -> Action:
    """Return an action that costs less than the `sampling_work` that the target needs now."""
    latest, settings, remaining_work = history.latest, history.settings, history.remaining_work
    if action := _regrid_network(history, sampling_work):
        return action
    reason = f"sampling alone would take {sampling_work:.2g} more work"
    training_work = history.estimate_training_work(latest.discretisation.draws)
    is_expensive = sampling_work > settings.training_multiple * training_work
    if latest.lacks_features and is_expensive and (action := _train_network(history, reason)):
        return action
    # A network's variance comes from the curvature of u, which a larger network does not remove.
    only_draws = latest.discretisation.trained and sampling_work < remaining_work
    costs = {
        name: latest.estimate.setup_work * settings.cost_factors[name] + sampling_work * ratio
        for name, ratio in history.work_ratios.items()
        if (name == "draws" or not only_draws)
        and ratio < settings.max_work_ratio
        and _refine_within_budget(history, {name: 1}, settings.trial_work_fraction)
    }
    name = min(costs, key=costs.__getitem__, default=None)
    if name and costs[name] < settings.max_work_ratio * sampling_work:
        finer = _refine_within_budget(history, {name: 1}, settings.refinement_work_fraction)
        return Action(finer, reason, variance_trial=name)
    if sampling_work > 2 * remaining_work:
        return _train_network(history, reason) or Action()
    return Action()


def _regrid_network(history: History, sampling_work: float) -> Action | None:
    """Return halved steps before much sampling, if that may reveal a costly time-step bias.

    A network serves any grid unchanged, and its variance falls about as fast as the cost rises.
    """
    estimate, current = history.latest.estimate, history.latest.discretisation
    settings, finer = history.settings, current.halve_steps(1)
    if (
        current.trained
        and sampling_work > settings.regrid_multiple * estimate.sampling_work
        and estimate.errors.time_step > settings.costly_bias_fraction * history.target_error
        and finer not in history.attempted
        and history.grid_limits.allows_halving(current, 1)
    ):
        reason = f"the time_step error may be {estimate.errors.time_step:.2g}"
        return Action(finer, reason, variance_trial="time_step")
    return None


def _train_network(history: History, reason: str) -> Action | None:
    """Return the network's first training, if it is affordable and suits the equation."""
    latest = history.latest
    # Features that capture a kink approximate it better than a smooth network does.
    captures_kink = latest.has_kink and not (latest.lacks_features or history.has_gradient_term)
    max_work = history.settings.refinement_work_fraction * history.remaining_work
    is_affordable = history.estimate_training_work(latest.discretisation.draws) < max_work
    if latest.has_log_link or captures_kink or not is_affordable:
        return None
    smallest = replace(latest.discretisation, size=0)
    return Action(history.grid_limits.switch_to_network(smallest), reason)


def _has_fit_stalled(history: History) -> bool:
    """Whether a larger least-squares fit is unlikely to remove the latest fit error."""
    latest, previous, settings = history.latest, history.previous, history.settings
    errors = latest.estimate.significant_errors
    previous_errors = previous.estimate.significant_errors
    has_grown = previous.discretisation.size < latest.discretisation.size >= settings.stall_size
    # A policy uses the fit's gradient, which is inaccurate long before the value is.
    tolerated = 0 if history.has_hamiltonian else history.target_error
    off_policy_error = settings.off_policy_fraction * latest.estimate.magnitude
    return (
        (has_grown and errors.fit > settings.stall_fraction * previous_errors.fit)
        or (latest.lacks_features and errors.fit > max(tolerated, errors.time_step))
        or (history.may_be_off_policy and errors.fit > off_policy_error)
    )


def _count_bias_refinements(history: History) -> tuple[dict[str, int], bool]:
    """Return how many times to apply each refinement, and `Action.pins_fit`."""
    latest, previous, target_error = history.latest, history.previous, history.target_error
    estimate, errors = latest.estimate, latest.estimate.significant_errors
    excluded = ("sampling", *history.pinned_components)
    reducible = sum(error for name, error in vars(errors).items() if name not in excluded)
    allowed = target_error - errors.bias + reducible
    threshold = max(history.settings.large_component_fraction * allowed, reducible / 10)
    counts = {"draws": int(errors.draws > threshold and history.has_named_integrals)}
    if errors.time_step > threshold:
        counts["time_step"] = estimate.choose_halving_count(target_error)
    if errors.fit <= max(threshold, 2 * estimate.rounding_error):
        return counts, False
    if latest.discretisation.is_stabilised and errors.fit > estimate.magnitude:
        # Its limits keep a fit finite on steps that are too long.
        counts.setdefault("time_step", 1)
    counts["fit"] = 1 if "time_step" in counts else _choose_size_increment(history)
    if latest.discretisation.trained and history.is_region:
        # A training starts its schedule anew, so one large step costs less than several small ones.
        reduction = errors.bias / (history.settings.region_error_fraction * target_error)
        counts["fit"] = max(round(math.log(reduction, history.settings.network_error_ratio)), 1)
    old, new = previous.discretisation, latest.discretisation
    if old.size < new.size and old.halvings == new.halvings:
        # A fit error that a larger model did not halve may come from the time step.
        previous_fit = previous.estimate.significant_errors.fit
        has_fixed_steps = "time_step" in history.pinned_components
        if has_fixed_steps and previous_fit < 1.3 * errors.fit and errors.fit < errors.time_step:
            return counts, True
        if previous_fit < 2 * errors.fit and estimate.errors.time_step > estimate.rounding_error:
            counts.setdefault("time_step", 1)
    return counts, False


def _choose_size_increment(history: History) -> int:
    """Return 2 if fits are cheap beside the sampling that would show that 1 was too little."""
    estimate, settings = history.latest.estimate, history.settings
    target_error = history.target_error
    fit_work = estimate.setup_work * settings.cost_factors["fit"] ** 2
    is_cheap = fit_work < estimate.estimate_restart_work(target_error)
    is_large = estimate.significant_errors.fit > settings.costly_bias_fraction * target_error
    return 2 if is_cheap and is_large and not history.latest.discretisation.trained else 1


def _refine_within_budget(
    history: History, requested: dict[str, int], work_fraction: float
) -> Discretisation | None:
    """Apply the `requested` refinements that are allowed and fit `work_fraction` of the rest.

    Those of the smallest error components are dropped first.
    """
    estimate, current = history.latest.estimate, history.latest.discretisation
    factors, pinned = history.settings.cost_factors, history.pinned_components
    if current.trained and history.is_region:
        factors = {**factors, **history.settings.network_cost_factors}
    counts = {name: requested.get(name, 0) * (name not in pinned) for name in factors}
    while counts["time_step"] and not history.grid_limits.allows_halving(
        current, counts["time_step"]
    ):
        counts["time_step"] -= 1
    counts["draws"] *= current.draws < history.settings.max_draws
    while names := [name for name, count in counts.items() if count]:
        growth = math.prod(factors[name] ** count for name, count in counts.items())
        if estimate.setup_work * growth < work_fraction * history.remaining_work:
            return replace(
                current.halve_steps(counts["time_step"]),
                size=current.size + counts["fit"],
                draws=4 * current.draws + 1 if counts["draws"] else current.draws,
            )
        counts[min(names, key=vars(estimate.significant_errors).__getitem__)] -= 1
    return None
