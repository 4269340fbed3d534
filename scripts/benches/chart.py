"""Plots the speed-ups over the peers as a bar chart."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from benches.peers import Comparison

_TITLES = {
    "stock": "Against Lightning, MLflow and Ray Tune",
    "expert": "Against a bare PyTorch loop",
    "cpu": "Against compute.device=cpu",
}
_BAR_COLOR = "#2a6fb0"


def plot_speedups(comparisons: Sequence[Comparison], file: str) -> None:
    panels = {
        peer: group
        for peer in _TITLES
        if (group := [item for item in comparisons if item.target.peer == peer])
    }
    figure = Figure((10.5, 1.6 + 0.28 * len(comparisons)), layout="constrained")
    heights = [len(group) + 1 for group in panels.values()]
    grid = figure.subplots(len(panels), height_ratios=heights, squeeze=False)
    for axes, (peer, group) in zip(grid.flat, panels.items(), strict=True):
        positions = range(len(group))
        axes.barh(positions, [item.value for item in group], 0.7, color=_BAR_COLOR)
        for position, item in zip(positions, group, strict=True):
            bar_end = item.value, position
            axes.annotate(
                f"{item.value:.1f}x", bar_end, (6, 0), textcoords="offset points", va="center"
            )
        axes.set_yticks(positions, [_format_label(item) for item in group])
        axes.set_title(_TITLES[peer], loc="left", fontweight="bold")
        axes.margins(x=0.09)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    grid.flat[-1].set_xlabel("Speed-up")
    figure.savefig(file, dpi=110)


def _format_label(comparison: Comparison) -> str:
    row = comparison.row
    suffix = ", per epoch" * (comparison.target.quantity == "seconds_per_epoch")
    return f"{row.work.replace('`', '')}{suffix}  {row.name}"
