"""Runs the notebooks and stores their outputs, which the manual shows.

python examples/refresh.py [notebook ...]
"""

import sys
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient


def execute(notebook: nbformat.NotebookNode, timeout: int | None = None) -> None:
    """Raises on a warning of the library. TensorFlow's logs and progress bounds are dropped."""
    # With no directories to search, the only kernel is the current interpreter.
    kernel = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    options = {"timeout": timeout, "record_timing": False, "coalesce_streams": True}
    NotebookClient(notebook, kernel, **options).execute(cleanup_kc=True)
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        logs = "".join(item.text for item in cell.outputs if item.get("name") == "stderr")
        if "ConvergenceWarning" in logs or "CoverageWarning" in logs:
            raise RuntimeError(logs)
        cell.outputs = [item for item in cell.outputs if item.get("name") != "stderr"]


if __name__ == "__main__":
    for path in sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb")):
        stored = nbformat.read(path, as_version=4)
        execute(stored)
        stored.metadata.language_info = {"name": "python"}
        nbformat.write(stored, path)
