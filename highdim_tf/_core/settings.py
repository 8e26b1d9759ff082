"""The base class of the immutable public objects."""

import dataclasses
from types import MappingProxyType
from typing import Any, Self

from highdim_tf._core.checks import format_value


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Settings:
    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes` applied, validated like a new instance."""
        return dataclasses.replace(self, **changes)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle through the constructor, which makes arrays and mappings read-only again."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        mutable_mappings = {
            k: dict(v) for k, v in values.items() if isinstance(v, MappingProxyType)
        }
        return _build, (type(self), values | mutable_mappings)

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        arguments = (
            f"{field.name}={format_value(value)}"
            for field, value in values
            if value is not field.default
        )
        return f"{type(self).__name__}({', '.join(arguments)})"


def _build(kind: type[Settings], values: dict[str, Any]) -> Settings:
    return kind(**values)
