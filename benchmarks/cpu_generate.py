"""Time fusee on default settings beside transformers' `generate` in bfloat16, on the CPU.

    python benchmarks/cpu_generate.py [MODEL] [--batches 1 16]

The two take turns on fresh prompts, after one warm-up each. A figure is the median of the output tokens a second.
"""

import argparse
import os
import statistics
import time

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch
from transformers import AutoModelForCausalLM

from fusee import LLM, SamplingParams

PROMPT_TOKENS, OUTPUT_TOKENS = 128, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    llm, peer = LLM(options.model), AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    parameters = SamplingParams(temperature=0, max_tokens=OUTPUT_TOKENS, ignore_eos=True)
    lengths = {"min_new_tokens": OUTPUT_TOKENS, "max_new_tokens": OUTPUT_TOKENS}
    engines = {
        "fusee": lambda prompts: llm.generate(prompts.tolist(), parameters, use_tqdm=False),
        "transformers": lambda prompts: peer.generate(prompts, attention_mask=prompts > 0, do_sample=False, **lengths),
    }
    torch.manual_seed(0)
    for batch in options.batches:
        rates: dict[str, list[float]] = {name: [] for name in engines}
        for _ in range(1 + options.repeats):
            prompts = torch.randint(256, 30000, (batch, PROMPT_TOKENS))
            for name, generate in engines.items():
                start = time.perf_counter()
                generate(prompts)
                rates[name].append(batch * OUTPUT_TOKENS / (time.perf_counter() - start))
        ours, theirs = (statistics.median(each[1:]) for each in rates.values())
        print(f"batch {batch}: fusee {ours:.1f} tok/s, transformers {theirs:.1f} tok/s, {ours / theirs:.2f} times")


if __name__ == "__main__":
    main()
