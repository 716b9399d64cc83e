"""python bench/speed/plot.py RESULTS.json OUT.svg: the time of a bf16 step at lr 3e-6, by system and link."""

import json
import sys
from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.figure import Figure

LINKS = {"loopback": "Loopback", "1gbit": "1 Gbit/s", "100mbit": "100 Mbit/s"}
LEFT_OUT = ("weightsync-async", "baseline")


def draw(results: dict[str, list[dict[str, float]]], out: Path) -> None:
    keys = [key.split() for key in results if key.startswith("bf16-3e-6 ")]
    systems = list(dict.fromkeys(system for _, system, _ in keys if system not in LEFT_OUT))
    if not systems:
        return
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    panels = figure.subplots(1, len(LINKS), sharex=True, sharey=True)
    for panel, (link, title) in zip(panels, LINKS.items(), strict=True):
        for row, system in enumerate(systems):
            times = [sample["ms"] for sample in results.get(f"bf16-3e-6 {system} {link}", [])]
            if not times:
                continue
            colour = "#0b6bcb" if system == "weightsync" else "#666666"
            panel.plot([min(times), max(times)], [row, row], color=colour)
            panel.plot(median(times), row, "o", color=colour)
            panel.annotate(
                f"{median(times):,.0f}", (max(times), row), (7, 0), textcoords="offset points", va="center", size=9
            )
        panel.set(title=title, xscale="log", xlim=(20, 100_000), xlabel="milliseconds")
        panel.set_xticks([100, 1000, 10_000], ["100", "1,000", "10,000"])
        panel.grid(axis="x", color="#e4e4e4")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(systems)), systems)
    panels[0].invert_yaxis()
    figure.suptitle("One bf16 step of SmolLM2-135M at lr 3e-6, from trainer to follower: median and range")
    out.parent.mkdir(parents=True, exist_ok=True)
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "weightsync"})
    figure.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    results = Path(sys.argv[1])
    draw(json.loads(results.read_text()) if results.exists() else {}, Path(sys.argv[2]))
