"""How one request is sampled."""

import copy
from dataclasses import dataclass
from numbers import Real
from typing import Any

from fusee import vllm_arguments
from fusee.errors import RequestError, check_integer

HOTTEST = 1e6  # beyond this every token is as likely as any other, and fp32 would in the end overflow


@dataclass(init=False, slots=True)  # with slots, assigning an unsupported parameter fails too
class SamplingParams:
    temperature: float  # 0 is greedy
    seed: int | None
    max_tokens: int | None  # None runs to the model's length
    ignore_eos: bool
    logprobs: int | None  # the likeliest tokens to report beside the sampled one; -1 for all

    def __init__(
        self,
        *,
        temperature: float = 1.0,
        seed: int | None = None,
        max_tokens: int | None = 16,
        ignore_eos: bool = False,
        logprobs: int | None = None,
        **others: Any,
    ) -> None:
        vllm_arguments.SAMPLING.screen(others)
        self.temperature = temperature
        self.seed = None if seed == -1 else seed
        self.max_tokens = max_tokens
        self.ignore_eos = ignore_eos
        self.logprobs = 1 if logprobs is True else logprobs
        self.check()

    def check(self) -> None:
        """Runs again when a request is made, since fields may be assigned."""
        if not isinstance(self.temperature, Real) or not 0 <= self.temperature <= HOTTEST:
            raise RequestError(f"temperature must be a number from 0 to {HOTTEST:.0f}, not {self.temperature!r}.")
        if self.ignore_eos not in (True, False):
            raise RequestError(f"ignore_eos must be True or False, not {self.ignore_eos!r}.")
        for name, least, most in (("seed", -(2**63), 2**64 - 1), ("max_tokens", 1, None), ("logprobs", -1, None)):
            if getattr(self, name) is not None:
                check_integer(RequestError, name, getattr(self, name), least, most)

    def clone(self) -> "SamplingParams":
        return copy.copy(self)
