"""The accuracy check: fusee against transformers, on the tokens that fusee generated."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from fusee import LLM
from fusee.runtime.request import Request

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


def greedy_run(llm, prompts, count):
    """For each prompt: its tokens with `count` more, and the logits [count, vocabulary] that chose those."""
    vocabulary = llm.engine.token_limit = llm._reader.vocabulary  # transformers may pick any id, and so may we
    requests = [
        Request(each.tokens, len(each.tokens) + count, ignore_eos=True, logprobs=vocabulary, media=each.media)
        for each in llm._reader.read(prompts)
    ]
    llm.engine.add(requests)
    while any(request.finish_reason is None for request in requests):
        llm.engine.step()
    assert [request.finish_reason for request in requests] == ["length"] * len(requests)
    return [(request.tokens.tolist(), torch.stack([*map(_in_order, request.scores)])) for request in requests]


def _in_order(scores):
    return torch.empty(len(scores.tokens) - 1).index_put_((torch.tensor(scores.tokens),), torch.tensor(scores.values))


class Reference:
    def __init__(self, folder, dtype=torch.float32):
        self.exact = self.load(folder, torch.float32)
        if dtype != torch.float32:
            self.rounded = self.load(folder, dtype)

    def load(self, folder, dtype):
        return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE)

    def check_fp32(self, runs):
        for tokens, logits in runs:
            expected = self._logits(self.exact, [(tokens, logits)])
            assert tokens[-len(logits) :] == expected.argmax(-1).tolist()
            assert (logits.log_softmax(-1) - expected.log_softmax(-1)).abs().max() < 1e-3

    def check_16_bits(self, runs):
        """Returns our relative error and that of transformers in the same dtype."""
        ours = torch.cat([logits for _, logits in runs])
        exact, rounded = self._logits(self.exact, runs), self._logits(self.rounded, runs)
        our_error, their_error = (float((each - exact).norm() / exact.norm()) for each in (ours, rounded))
        assert their_error < 0.2, "these weights amplify rounding too much for the check to mean anything"
        assert our_error <= 1.5 * their_error, f"error {our_error:.2e} against {their_error:.2e}"
        for first, second in ((ours, exact), (exact, ours)):
            assert (first.argmax(-1, keepdim=True) == second.topk(5).indices).any(-1).all(), "outside the top five"
        return our_error, their_error

    @torch.no_grad()
    def _logits(self, model, runs):
        return torch.cat([self._last_logits(model, tokens[:-1], len(logits)) for tokens, logits in runs])

    def _last_logits(self, model, tokens, count):
        """In chunks, since fp32 attention over a long context would hold all its scores at once."""
        cache, rows = None, []
        for chunk in torch.tensor([tokens], device=DEVICE).split(2048, 1):
            result = model(chunk, past_key_values=cache, use_cache=True, logits_to_keep=count)
            cache = result.past_key_values
            rows.append(result.logits[0])
        return torch.cat(rows)[-count:].float().cpu()
