"""The result of solving a system."""

import json
import os
from collections.abc import Iterator, Mapping

from highdim_tf._core import archive
from highdim_tf._core.names import resolve_name
from highdim_tf._core.stats import SolveStats
from highdim_tf._solution import export, storage
from highdim_tf._solution.solution import PIDESolution


class SystemSolution(Mapping[str, PIDESolution]):
    """A `PIDESolution` for each component, by name.

    Attributes:
        converged: Whether every component met the tolerance.
        message: What limits those that did not.
        seconds: How long the solve took.
    """

    def __init__(self, solutions: Mapping[str, PIDESolution]) -> None:
        self._solutions = dict(solutions)
        messages = [f"{name}: {each.message}" for name, each in solutions.items() if each.message]
        self.message, self.converged = " ".join(messages), not messages
        self.seconds = sum(each.seconds for each in solutions.values())

    @property
    def stats(self) -> dict[str, SolveStats | None]:
        """The `PIDESolution.stats` of each component, by name."""
        return {name: solution.stats for name, solution in self.items()}

    def __getitem__(self, name: str) -> PIDESolution:
        if (name := resolve_name(name, self._solutions)) not in self._solutions:
            raise KeyError(f"The components are {list(self)}, got {name!r}.")
        return self._solutions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._solutions)

    def __len__(self) -> int:
        return len(self._solutions)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file that `load` opens without the system's functions."""
        members = {
            f"{i}.hdtf": storage.pack_record(each._pending.complete())
            for i, each in enumerate(self.values())
        }
        manifest = {"format": storage.FORMAT_VERSION, "components": list(self)}
        storage.write_archive(
            archive.pack_zip(members | {storage.MANIFEST: json.dumps(manifest).encode()}), path
        )

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write one SavedModel. Each output's name starts with its component's, as in `prey_u`."""
        surfaces = {name: each._surface for name, each in self.items()}
        export.export_surfaces(surfaces, max((each.ts for each in self.values()), key=len), path)

    def summary(self) -> None:
        """Print the `PIDESolution.summary` of each component."""
        for name, solution in self.items():
            print(f"{'component':<13}{name}")
            solution.summary()

    def __repr__(self) -> str:
        return f"SystemSolution({self._solutions})"
