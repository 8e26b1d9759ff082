"""Changes of the state and of the value on given dates."""

from dataclasses import dataclass
from typing import Any

from highdim_tf._core import checks
from highdim_tf._core.settings import Settings
from highdim_tf._core.types import UserFunction


@dataclass(frozen=True, eq=False, repr=False)
class Event(Settings):
    """At each of `times`, in the direction away from g, u(x) becomes `value(t, x, u(move(t, x)))`.

    `move` names any of `t, x`, and `value` any of `t, x, u`, with x before the move. Each defaults
    to the identity.
    """

    times: Any
    move: UserFunction | None = None
    value: UserFunction | None = None

    def __post_init__(self) -> None:
        self._set("times", checks.to_real_array("Event times", self.times).reshape(-1))
        if self.move is None and self.value is None:
            raise ValueError("Event changes nothing; give it a move, a value or both.")
        for name in ("move", "value"):
            if getattr(self, name) is not None:
                checks.check_callable(f"Event {name}", getattr(self, name))
