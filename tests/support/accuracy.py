"""The accuracy check, as assertions."""

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from fusee import LLM, accuracy
from fusee.accuracy import greedy_run

__all__ = ["greedy_run"]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def random_prompts(lengths, vocabulary=256, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(vocabulary, size=length).tolist() for length in lengths]


def on_ranks(count):
    """Settings for that many ranks, which share the GPUs that there are."""
    if not torch.cuda.is_available():
        return dict(tensor_parallel_size=count)
    devices = [rank % torch.cuda.device_count() for rank in range(count)]
    return dict(tensor_parallel_size=count, device_ids=devices, gpu_memory_utilization=0.5)


def open_for_logits(folder, **settings):
    return LLM(folder, logprobs_mode="raw_logits", **settings)


class Reference:
    def __init__(self, folder, dtype=torch.float32):
        self.exact = self.load(folder, torch.float32)
        if dtype != torch.float32:
            self.rounded = self.load(folder, dtype)

    def load(self, folder, dtype):
        config = AutoConfig.from_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **accuracy.attention_for(config))
        return accuracy.fix_rope_length(model, config.max_position_embeddings).to(DEVICE)

    def logits(self, model, run):
        return accuracy.reference_logits(model, run)

    def check_fp32(self, runs):
        figures, fault = accuracy.judge(runs, self._all_logits(self.exact, runs), None)
        assert not fault, f"{figures}; {fault}"

    def check_16_bits(self, runs):
        """Returns our relative error and that of transformers in the same dtype, as text."""
        exact, rounded = self._all_logits(self.exact, runs), self._all_logits(self.rounded, runs)
        assert accuracy.relative_error(rounded, exact) < 0.2, "these weights amplify rounding too much for a check"
        figures, fault = accuracy.judge(runs, exact, rounded)
        assert not fault, f"{figures}; {fault}"
        return figures

    @torch.no_grad()
    def _all_logits(self, model, runs):
        return torch.cat([self.logits(model, run) for run in runs])
