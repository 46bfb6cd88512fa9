"""Draw the docs' chart: python -m tests.benchmarks.chart RESULTS.json docs/drain.svg"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

TITLES = {"peers postgresql": "PostgreSQL", "peers sqlite": "SQLite", "peers mariadb": "MariaDB"}

results = json.loads(Path(sys.argv[1]).read_text())
plt.rcParams.update({"svg.fonttype": "none", "font.size": 10})
heights = [len(results[group]) for group in TITLES]
figure, panels = plt.subplots(3, sharex=True, figsize=(8, 5), height_ratios=heights)
for panel, (group, title) in zip(panels, TITLES.items(), strict=True):
    names, rates = zip(*sorted(results[group].items(), key=lambda item: item[1]), strict=True)
    colours = ["#2463a6" if name.startswith("Looper") else "#a3abb5" for name in names]
    panel.bar_label(panel.barh(names, rates, color=colours), fmt="{:,.0f}", padding=3)
    panel.set_title(title, loc="left", fontweight="bold")
    panel.spines[["top", "right", "bottom"]].set_visible(False)
    panel.tick_params(length=0, labelbottom=False)
    panel.margins(x=0.12)
panels[-1].set_xlabel("rows delivered per second")
figure.tight_layout()
figure.savefig(sys.argv[2], metadata={"Date": None, "Creator": None})
