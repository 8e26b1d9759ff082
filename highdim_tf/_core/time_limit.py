"""The wall-clock limit that `max_seconds` implies, and the error for one that is too short."""

import math
from contextvars import ContextVar

# Work under max_seconds ends within TIME_FACTOR * max_seconds + GRACE_SECONDS.
TIME_FACTOR, GRACE_SECONDS = 1.5, 2.0
# Work is interrupted at this fraction of that limit, since a running kernel has to finish first.
INTERRUPT_FRACTION = 0.92

# The `max_seconds` of the solve whose functions are being bound.
binding_max_seconds: ContextVar[float | None] = ContextVar("binding_max_seconds", default=None)


class TimeLimitError(ValueError):
    """`max_seconds` is too short for a first result."""


def compute_allowed_seconds(max_seconds: float) -> float:
    """Return the seconds after which work is interrupted."""
    return INTERRUPT_FRACTION * (TIME_FACTOR * max_seconds + GRACE_SECONDS)


def create_time_limit_error(
    seconds: float, reason: str, component_count: int = 1
) -> TimeLimitError:
    """Return the error for a first result that needs `seconds` per component of a system."""
    # Each component gets at least max_seconds / (component_count + 1).
    seconds = math.ceil(seconds * (component_count + 1 if component_count > 1 else 1))
    return TimeLimitError(
        f"max_seconds is too short: a first answer needs about {seconds} s on this machine, "
        f"{reason}. Pass max_seconds={seconds} or more, or omit it."
    )
