"""How plots look: SVG on a clear background, in colours for light and dark pages."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib

INK = "#7d8590"
STYLE: dict[Any, Any] = {
    **dict.fromkeys(
        ["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], INK
    ),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
    "legend.frameon": False,
    "svg.fonttype": "none",
    # The same results then give the same file.
    "svg.hashsalt": "kvferry",
}


def save_all(figures: Iterator[tuple[str, Any]], folder: Path) -> None:
    """The figures must be made as they are asked for, since only then does the style apply."""
    folder.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context(STYLE):
        for name, figure in figures:
            path = folder / f"{name}.svg"
            figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})
            print(f"drew {path}")
