"""Compare user-given names as Python compares identifiers: after NFKC normalisation.

The parser turns the argument name U+00B5 (micro sign) into U+03BC (mu), but leaves strings as they
are. Keys keep the user's spelling, and every lookup goes through `resolve_name`.
"""

import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any


def normalize_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name)


def resolve_name(name: Any, known_names: Iterable[str]) -> Any:
    """Return the entry of `known_names` that is the same identifier as `name`, or else `name`."""
    if not isinstance(name, str):
        return name
    normalized = normalize_name(name)
    return next((known for known in known_names if normalize_name(known) == normalized), name)


def resolve_keys[T](values: Mapping[str, T], known_names: Iterable[str]) -> dict[str, T]:
    """Return `values` with its keys spelled as in `known_names`."""
    check_distinct_names("parameters", values)
    known_names = tuple(known_names)
    return {resolve_name(name, known_names): value for name, value in values.items()}


def check_distinct_names(argument: str, names: Iterable[str]) -> None:
    """Raise `ValueError` if two of `names` are the same identifier."""
    spellings: dict[str, str] = {}
    for name in names:
        if (first := spellings.setdefault(normalize_name(str(name)), name)) != name:
            raise ValueError(
                f"{argument}: {first!a} and {name!a} are the same Python identifier; rename one."
            )
