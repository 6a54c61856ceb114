"""Line charts, as SVG whose text the browser draws, so that every script shows without extra fonts."""

import io
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

Point = tuple[float, float]

STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "classlab",
    "font.family": "sans-serif",
    "font.size": 10,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9ca3af",
    "axes.grid": True,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 11,
    "grid.color": "#eceef1",
    "legend.edgecolor": "none",
    "xtick.color": "#4b5563",
    "ytick.color": "#4b5563",
}
COLOURS = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#dc2626", "#0891b2", "#ca8a04", "#db2777", "#4b5563", "#65a30d"]


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    lines: Mapping[str, Sequence[Point]]
    percent: bool = False
    from_zero: bool = False
    joined: bool = True
    stages: Mapping[str, float] = field(default_factory=dict)  # where each later stage starts
    ticks: Sequence[str] = ()  # names for x = 0, 1, 2 ...
    legend: bool = True

    def svg(self) -> str:
        from matplotlib import rc_context, ticker
        from matplotlib.figure import Figure

        # matplotlib measures text in its own font, and warns about letters that only the browser will need.
        with rc_context(STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):  # type: ignore[arg-type]
            figure = Figure((4.6, 3.0))
            axes = figure.add_axes((0.14, 0.16, 0.83, 0.73), xlabel=self.x_label)
            axes.set_title(self.title, y=1.02)  # a given place spares a slow search for one
            for number, (name, points) in enumerate(self.lines.items()):
                style = ("o" if len(points) <= 30 or not self.joined else "") + "-" * self.joined
                colour = COLOURS[number % len(COLOURS)]
                axes.plot(
                    [x for x, _ in points],
                    [y for _, y in points],
                    style,
                    label=name,
                    color=colour,
                    markersize=4,
                    linewidth=1.5,
                )
            for name, start in self.stages.items():
                axes.axvline(start, color="#6b7280", linestyle="--", linewidth=1)
                axes.text(
                    start,
                    0.98,
                    f"\N{NO-BREAK SPACE}{name} stage",
                    transform=axes.get_xaxis_transform(),
                    va="top",
                    color="#4b5563",
                )
            axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
            axes.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
            axes.yaxis.set_major_formatter(lambda y, _: _percent(y) if self.percent else f"{y:g}")
            if self.ticks:
                axes.set_xticks(range(len(self.ticks)), self.ticks, rotation=20 * (len("".join(self.ticks)) > 40))
                axes.set_xlim(-0.5, len(self.ticks) - 0.5)
            low, high = axes.get_ylim()
            if self.from_zero or self.stages:  # with room for the stages' names above the curves
                low = 0 if self.from_zero else low
                axes.set_ylim(low, high + (high - low) / 10)
            if self.legend and len(self.lines) > 1:
                axes.legend()
            figure.savefig(
                text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
            )
        return text.getvalue()


def _percent(share: float) -> str:
    return f"{100 * share:g}%" if 0 <= round(share, 9) <= 1 else ""  # an axis has a margin beyond its data
