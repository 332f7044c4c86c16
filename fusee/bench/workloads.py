"""Fixed workloads, run through the `LLM` interface that fusee and vLLM share.

Every repeat draws new prompts, so the prefix cache helps only where a workload shares a prefix.
Published figures rest on these definitions: add workloads, but do not change them.
"""

import functools
import json
import random
import time
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

COLOUR = {"enum": ["red", "green", "blue", "yellow", "purple"]}
FIELDS = {
    f"{part}_{kind}": schema
    for part in ("roof", "door", "window", "garden", "garage")
    for kind, schema in (
        ("colour", COLOUR),
        ("is_new", {"type": "boolean"}),
        ("code", {"type": "string", "pattern": "^[a-z]{8}$"}),
    )
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}


class Workloads:
    """Each public method runs once and returns its figure."""

    def __init__(self, llm: Any, sampling_params: ModuleType, seed: int) -> None:
        self.llm, self.params, self.rng = llm, sampling_params, random.Random(seed)

    def _ids(self, length: int) -> list[int]:
        return [self.rng.randrange(256, 30000) for _ in range(length)]

    def _seconds(self, prompts: list[list[int]], lengths: list[int], **options: object) -> float:
        settings = dict(temperature=0.0, ignore_eos=True) | options
        params = [self.params.SamplingParams(max_tokens=n, **settings) for n in lengths]
        start = time.perf_counter()
        results = self.llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)
        seconds = time.perf_counter() - start
        assert [len(r.outputs[0].token_ids) for r in results] == lengths
        assert all(r.outputs[0].text for r in results if len(r.outputs[0].token_ids) > 8)
        return seconds

    def decode(self, batch: int, **options: object) -> float:
        return batch * 256 / self._seconds([self._ids(128) for _ in range(batch)], [256] * batch, **options)

    def prefill(self, length: int, **options: object) -> float:
        return 1e3 * self._seconds([self._ids(length)], [1], **options)

    def many(self, count: int) -> float:
        return count * 16 / self._seconds([self._ids(32) for _ in range(count)], [16] * count)

    def next_turn(self, length: int) -> float:
        history = self._ids(length)
        self._seconds([history], [1])  # fills the prefix cache
        return 1e3 * self._seconds([history + self._ids(40)], [1])

    def long_decode(self) -> float:
        prompt = self._ids(30000)
        self._seconds([prompt], [1])  # fills the prefix cache
        return 256 / self._seconds([prompt], [256])

    def mixed(self) -> float:
        prompts = [self._ids(self.rng.randint(100, 1024)) for _ in range(256)]
        lengths = [self.rng.randint(100, 1024) for _ in prompts]
        return sum(lengths) / self._seconds(prompts, lengths, temperature=0.6)

    def shared_prefix(self) -> float:
        prefix = self._ids(8192)
        return 128 * 128 / self._seconds([prefix + self._ids(32) for _ in range(128)], [128] * 128)

    def beam(self, width: int) -> float:
        params = self.params.BeamSearchParams(beam_width=width, max_tokens=64, ignore_eos=True)
        prompts = [{"prompt_token_ids": self._ids(512)} for _ in range(8)]
        start = time.perf_counter()
        results = self.llm.beam_search(prompts, params)
        assert all([len(beam.tokens) for beam in r.sequences] == [512 + 64] * width for r in results)
        return 1e3 * (time.perf_counter() - start)

    def json_documents(self) -> float:
        grammar = self.params.StructuredOutputsParams(json=SCHEMA)
        params = self.params.SamplingParams(temperature=1.0, max_tokens=256, structured_outputs=grammar)
        prompts = [{"prompt_token_ids": self._ids(128)} for _ in range(128)]
        start = time.perf_counter()
        results = self.llm.generate(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - start
        for output in (r.outputs[0] for r in results):
            if output.finish_reason == "stop":
                assert json.loads(output.text).keys() == FIELDS.keys()
            else:  # random weights can spend the budget on white space or one letter at a time
                assert len(output.token_ids) == 256 and output.text.lstrip().startswith("{")
        return sum(len(r.outputs[0].token_ids) for r in results) / seconds


# name: (unit, timed repeats after one warm-up, workload)
type Suite = Mapping[str, tuple[str, int, Callable[[Workloads], float]]]

SUITE: Suite = {
    "decode_b1": ("tok/s", 3, lambda workloads: workloads.decode(1)),
    "decode_b8": ("tok/s", 2, lambda workloads: workloads.decode(8)),
    "decode_b64": ("tok/s", 2, lambda workloads: workloads.decode(64)),
    "decode_b256": ("tok/s", 2, lambda workloads: workloads.decode(256)),
    "top_p_logprobs_b64": ("tok/s", 1, lambda workloads: workloads.decode(64, temperature=0.8, top_p=0.9, logprobs=5)),
    "prefill_512": ("ms", 5, lambda workloads: workloads.prefill(512)),
    "prefill_8k": ("ms", 3, lambda workloads: workloads.prefill(8192)),
    "prefill_30k": ("ms", 1, lambda workloads: workloads.prefill(30000)),
    "decode_at_30k": ("tok/s", 1, Workloads.long_decode),
    "mixed": ("tok/s", 1, Workloads.mixed),
    "shared_prefix": ("tok/s", 1, Workloads.shared_prefix),
    "beam_8": ("ms", 1, lambda workloads: workloads.beam(8)),
    "json_b128": ("tok/s", 1, Workloads.json_documents),
}
PENALTIES = {"temperature": 0.7, "repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5}
FURTHER: Suite = {  # run only when named
    **{
        f"decode_b{batch}": ("tok/s", 1, functools.partial(Workloads.decode, batch=batch))
        for batch in (2, 3, 5, 17, 100, 500)
    },
    "top_k_b1": ("tok/s", 1, lambda workloads: workloads.decode(1, temperature=0.7, top_k=20, top_p=0.8)),
    "penalties_b64": ("tok/s", 1, lambda workloads: workloads.decode(64, **PENALTIES)),
    "prompt_logprobs_2k": ("ms", 3, lambda workloads: workloads.prefill(2048, prompt_logprobs=5)),
    "next_turn_at_16k": ("ms", 3, lambda workloads: workloads.next_turn(16000)),
    "many_1k": ("tok/s", 1, lambda workloads: workloads.many(1000)),
    "many_10k": ("tok/s", 1, lambda workloads: workloads.many(10000)),
}
