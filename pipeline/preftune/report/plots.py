"""Figures. They are drawn without pyplot, so any thread can make one and no window opens."""

import base64
import io
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLOURS = ("#4f46e5", "#d97706")
TRAINING_PANELS = {
    "reward": "Reward",
    "kl": "KL from the untuned model (nats)",
    "beta": "KL penalty β",
    "entropy": "Entropy of a reply (nats)",
    "words": "Words in a reply",
    "repetition": "Share of repeated n-grams",
}


def panels(titles: Sequence[str], x_label: str, columns: int) -> tuple[Figure, list[Axes]]:
    rows = len(titles) // columns
    figure = Figure(figsize=(max(6, 3.6 * columns), 2.2 * rows + 0.8), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, sharex=True).flat)
    for panel, title in zip(axes, titles, strict=True):
        panel.set_title(title, loc="left", fontsize=11)
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    for panel in axes[-columns:]:
        panel.set_xlabel(x_label)
    return figure, axes


def training_curves(history: Sequence[Mapping[str, float]], kl_target: float | None) -> str:
    """An image, as a data address."""
    figure, axes = panels(list(TRAINING_PANELS.values()), "Episodes", columns=3)
    episodes = [metrics["episodes"] for metrics in history]
    for panel, key in zip(axes, TRAINING_PANELS, strict=True):
        values = [metrics[key] for metrics in history]
        panel.plot(episodes, values, color=COLOURS[0], marker="." if len(history) < 10 else None)
        if key == "kl" and kl_target:
            panel.axhline(kl_target, color=COLOURS[1], linestyle="--", label="target")
            panel.legend(frameon=False, loc="lower right")
    return _data_address(figure)


def learning_curve(points: Sequence[Sequence[float]], chance: float) -> str:
    figure, (panel,) = panels(["Validation accuracy"], "Picks trained on", columns=1)
    panel.plot(*zip(*points, strict=True), color=COLOURS[0], marker="o")
    panel.axhline(chance, color=COLOURS[1], linestyle="--", label="chance")
    panel.set_xlim(left=0)
    panel.legend(frameon=False, loc="center right")
    return _data_address(figure)


def _data_address(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
