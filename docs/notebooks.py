"""MkDocs hooks that typeset formulas, and make a page of each notebook in examples/."""

import base64
import html
import json
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

EXAMPLES = Path(__file__).parents[1] / "examples"


def on_files(files: Files, config: Any) -> Files:
    for path in sorted(EXAMPLES.glob("*.ipynb")):
        for name, content in _convert_notebook(path).items():
            files.append(File.generated(config, f"examples/{name}", content=content))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Convert GitHub's formula syntax, `math` fences and $`...`$, to that of MathJax."""
    markdown = re.sub(
        r"^```math\n(.*?)^```",
        lambda match: rf"<div>\[{html.escape(match[1])}\]</div>",
        markdown,
        flags=re.MULTILINE | re.DOTALL,
    )
    return re.sub(r"(\$)`(.+?)`\$", _escape_formula, markdown)


def _convert_notebook(path: Path) -> dict[str, Any]:
    """Return the page, its images and the notebook itself, by file name."""
    contents: dict[str, Any] = {path.name: path.read_bytes()}
    parts = []
    for cell in json.loads(contents[path.name])["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "markdown":
            parts.append(re.sub(r"(\$\$?)(.+?)\1", _escape_formula, source))
            continue
        parts.append(f"```python\n{source}\n```")
        for output in cell["outputs"]:
            data = output.get("data", {})
            if "image/png" in data:
                name = f"{path.stem}_{len(contents)}.png"
                contents[name] = base64.b64decode(data["image/png"])
                parts.append(f"![The plot that the code above draws]({name})")
            else:
                text = "".join(output.get("text") or data["text/plain"])
                parts.append(f"```text\n{text.rstrip()}\n```")
    parts.append(f"[Download the notebook]({path.name})")
    return contents | {f"{path.stem}.md": "\n\n".join(parts)}


def _escape_formula(match: re.Match[str]) -> str:
    """Return the formula with MathJax delimiters, and with entities for Markdown syntax."""
    formula = rf"\[{match[2]}\]" if match[1] == "$$" else rf"\({match[2]}\)"
    return re.sub(r"[\\_*<\[\]]", lambda sign: f"&#{ord(sign[0])};", formula)
