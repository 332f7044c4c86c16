"""Make tables and a plot of speed from the JSON lines of `fusee bench`, for both engines.

python benchmarks/report.py figures.jsonl docs/speed.png
"""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from fusee.bench.shapes import config_of, random_weights

BYTES, FLOPS = 3.13e12, 813e12  # a second, as measured on the H100
APART = "start_cold", "start_warm", "beam_8"  # their ratios are so large that they would lead an average
HEADLINE = {
    "decode_b1": "1 request",
    "decode_b64": "64 requests",
    "http_c256": "256 HTTP\nclients",
    "top_p_logprobs_b64": "Top-p and\nlogprobs",
    "json_b128": "JSON\nschema",
    "shared_prefix": "Shared\nprefix",
    "prefill_512": "Prefill of\n512",
    "prefill_30k": "Prefill of\n30,000",
}
# Requests, the tokens that they have in common, each one's own prompt, and its output.
SHAPES = {
    **{f"decode_b{count}": (count, 0, 128, 256) for count in (1, 8, 64, 256)},
    **{f"http_c{count}": (count, 0, 128, 256) for count in (1, 64, 256)},
    "top_p_logprobs_b64": (64, 0, 128, 256),
    "json_b128": (128, 0, 128, 256),
    "shared_prefix": (128, 8192, 32, 128),
    "prefill_512": (1, 0, 512, 1),
    "prefill_8k": (1, 0, 8192, 1),
    "prefill_30k": (1, 0, 30000, 1),
    "decode_at_30k": (1, 0, 30000, 256),
}


class Floor:
    """The least time for a model's steps: the greater of its bytes and its arithmetic, at the card's rates."""

    def __init__(self, model):
        config = config_of(model)
        weights = random_weights(config, "meta")
        self.layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
        head_size = config.get("head_dim", config["hidden_size"] // heads)
        self.chosen = config.get("num_experts_per_tok", 1) / config.get("num_experts", 1)
        self.head = config["vocab_size"] * config["hidden_size"]
        self.key_bytes = 4 * config["num_key_value_heads"] * head_size * self.layers
        self.key_flops = 4 * heads * head_size * self.layers
        self.sizes = [  # whether it is an expert's, its bytes, and its weights
            (".experts." in name, each.nbytes, each.numel() * (8 if name.endswith("qweight") else each.dim() == 2))
            for name, each in weights.items()
            if ".layers." in name
        ]

    def step(self, rows, samples, keys_read, pairs):
        touched = 1 - (1 - self.chosen) ** rows
        size = 2 * self.head + sum(size * (touched if expert else 1) for expert, size, _ in self.sizes)
        used = sum(count * (self.chosen if expert else 1) for expert, _, count in self.sizes)
        needed = 1 if rows == samples else 1 - 1 / self.layers  # a prompt's rows can skip the last layer
        flops = needed * (2 * used * rows + self.key_flops * pairs) + 2 * self.head * samples
        return max((size + self.key_bytes * keys_read) / BYTES, flops / FLOPS)

    def figure(self, workload, unit):
        count, common, own, output = SHAPES[workload]
        pairs = common**2 / 2 + count * own * (common + own / 2)
        seconds = self.step(common + count * own, count, 0, pairs) * (workload != "decode_at_30k")
        for length in range(own + 1, own + output):
            seconds += self.step(count, count, common + count * length, count * (common + length))
        return count * output / seconds if unit == "tok/s" else 1e3 * seconds


def speed_up(value, other, unit):
    return value / other if unit == "tok/s" else other / value


def read(path):
    """By model and workload: the unit, and the medians of fusee and of vLLM. What only one of them ran is left out."""
    runs = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for row in map(json.loads, Path(path).read_text().splitlines()):
        runs[row["model"]][row["workload"], row["unit"]][row["engine"]].append(row["value"])
    figures = {
        model: {
            workload: (unit, statistics.median(values["fusee"]), statistics.median(values["vllm"]))
            for (workload, unit), values in rows.items()
            if values["fusee"] and values["vllm"]
        }
        for model, rows in runs.items()
    }
    return {model: rows for model, rows in figures.items() if rows}


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_tables(figures):
    for model, rows in figures.items():
        floor = Floor(model)
        print(f"### {model}\n\n| Workload | Unit | fusee | vLLM | Ratio | Of the ceiling |\n|---|---|---|---|---|---|")
        for workload, (unit, ours, theirs) in rows.items():
            share = f"{speed_up(ours, floor.figure(workload, unit), unit):.0%}" if workload in SHAPES else ""
            ratio = speed_up(ours, theirs, unit)
            print(f"| `{workload}` | {unit} | {number(ours)} | {number(theirs)} | {ratio:.2f} | {share} |")
        print()
    print("| Model | All rows | Without start-up and beams |\n|---|---|---|")
    for model, rows in figures.items():
        ratios = {workload: speed_up(ours, theirs, unit) for workload, (unit, ours, theirs) in rows.items()}
        means = (statistics.geometric_mean(ratios[each] for each in ratios if each not in out) for out in ((), APART))
        print(f"| {model} | {next(means):.2f} | {next(means):.2f} |")


def draw(figures, path):
    figure = Figure(figsize=(9, 3.2), layout="constrained", dpi=110)
    panel = figure.add_subplot()
    models = [model for model, rows in figures.items() if HEADLINE.keys() <= rows.keys()]
    width = 0.84 / len(models)
    for place, model in enumerate(models):
        ratios = [speed_up(ours, theirs, unit) for unit, ours, theirs in map(figures[model].get, HEADLINE)]
        places = [index + (place - (len(models) - 1) / 2) * width for index in range(len(ratios))]
        panel.bar_label(panel.bar(places, ratios, width, label=model), fmt="%.1f", fontsize=8)
    panel.axhline(1, color="black", linewidth=1, label="vLLM")
    panel.set_xticks(range(len(HEADLINE)), HEADLINE.values())
    panel.set(ylabel="Times as fast as vLLM", title="fusee on one H100")
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False)
    figure.savefig(path, metadata={"Software": None})


if __name__ == "__main__":
    print_tables(figures := read(sys.argv[1]))
    draw(figures, sys.argv[2])
