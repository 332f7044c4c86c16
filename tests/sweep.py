"""Try every causal language model of the installed transformers on the CPU, and write the tables of docs/models.md.

    python -m tests.sweep docs/models.md [MODEL_TYPE ...]

It fails if any model is wrong or crashes.
"""

import logging
import multiprocessing
import os
import re
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter, defaultdict
from pathlib import Path

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fusee import accuracy
from fusee.errors import FuseeError, summary
from tests.support.accuracy import greedy_run, open_for_logits, random_prompts
from tests.support.architectures import LENGTH, write_shrunk
from tests.support.interpreter import poison_cache
from tests.support.programs import layer_launches

HEADING = "## All architectures\n"
SECONDS, MEMORY_BYTES = 300, 12 * 2**30


def try_one(family):
    signal.alarm(SECONDS)
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FUSEE_CACHE_DIR"], folder = f"{scratch}/cache", Path(scratch, "model")
        try:
            write_shrunk(folder, family)
            model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
            assert whole_logits(model, list(range(150))).isfinite().all(), "its logits are not finite"
        except Exception as error:
            return family, "unshrunk", summary(error)
        try:
            return family, *compare(folder, accuracy.fix_rope_length(model, LENGTH))
        except FuseeError as error:
            return family, "refused", str(error).replace(scratch, "")
        except Exception:
            return family, "crashed", traceback.format_exc()


@torch.no_grad()
def whole_logits(model, tokens):
    given = torch.tensor([tokens])
    return model(given, attention_mask=torch.ones_like(given), use_cache=False).logits[0].float()


def compare(folder, model):
    """Several requests in one batch, in chunks, past a page and past any window."""
    with open_for_logits(folder, dtype="float32", max_num_seqs=3, max_num_batched_tokens=40) as llm:
        poison_cache(llm.engine.runner)
        runs = greedy_run(llm, random_prompts([130, 1, 37, 9]), 5)
    exact = torch.cat([whole_logits(model, tokens[:-1])[-len(logits) :] for tokens, logits in runs])
    figures, fault = accuracy.judge(runs, exact, None)
    return ("wrong", f"{figures}; {fault}") if fault else ("matches", layer_launches(folder))


def tables(results):
    by_outcome, by_reason = defaultdict(dict), defaultdict(list)
    for family, outcome, detail in sorted(results):
        by_outcome[outcome][family] = detail
    for family, reason in by_outcome["refused"].items():
        reason = re.sub(
            r"^Cannot (trace|build this|tabulate) \w+( model)?:.*", r"Cannot \1 its code", reason, flags=re.S
        )
        by_reason[reason.partition(". ")[0].removesuffix(".")].append(f"`{family}`")
    counts = {outcome: len(each) for outcome, each in by_outcome.items()}
    lines = [
        f"`make sweep` wrote this with transformers {transformers.__version__}. Of its {len(results)} causal language "
        f"models, {counts['matches']} match,",
        f"{counts['refused']} are refused, and {counts['unshrunk']} could not be shrunk.",
        "\n| `model_type` | Launches a layer at batch 1 | Of those, unfused |\n|---|---|---|",
        *(f"| `{family}` | {launches} | {unfused} |" for family, (launches, unfused) in by_outcome["matches"].items()),
        "\n| Refused because | `model_type` |\n|---|---|",
        *(f"| {reason} | {', '.join(families)} |" for reason, families in sorted(by_reason.items())),
        f"\nNot shrunk, and so not tried: {', '.join(f'`{each}`' for each in by_outcome['unshrunk'])}.\n",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    page, chosen, results = Path(sys.argv[1]), sys.argv[2:], []
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    import fusee.compiler.pipeline  # noqa: F401  (once, before the forks)

    with multiprocessing.get_context("fork").Pool(min(len(os.sched_getaffinity(0)), 8), maxtasksperchild=1) as pool:
        for result in pool.imap_unordered(try_one, chosen or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)):
            print(*result, flush=True)
            results.append(result)
    print(outcomes := Counter(outcome for _, outcome, _ in results))
    if outcomes["wrong"] or outcomes["crashed"]:
        sys.exit(1)
    if not chosen:
        page.write_text(f"{page.read_text().partition(HEADING)[0]}{HEADING}\n{tables(results)}")
