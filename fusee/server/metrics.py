"""Prometheus metrics, under vLLM's names and with its buckets."""

import bisect
import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from fusee.server.messages import Ready, Step

logger = logging.getLogger(__name__)

SLOW = 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80
FIRST_TOKEN = 0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, *SLOW, 160, 640, 2560
# fusee's steps are often shorter than vLLM's first bucket, so there are three more.
NEXT_TOKEN = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, *SLOW
REQUEST = 0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680
GAUGES = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
COUNTERS = "prompt_tokens", "prompt_tokens_cached", "generation_tokens", "prefix_cache_queries", "prefix_cache_hits"


class Times(NamedTuple):
    arrived: float
    seated: float
    first_token: float


class Histogram:
    """Unlike the library's, it takes a whole step's tokens in one call."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds, self.counts, self.total = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += times
        self.total += value * times


class Metrics(Collector):
    def __init__(self, model: str, ready: Ready) -> None:
        self._labels, self._ready = {"model_name": model, "engine": "0"}, ready
        every = (digit * 10**power for power in range(9) for digit in (1, 2, 5))
        lengths = [each for each in every if each <= ready.capacity.max_model_len]
        bounds = {
            "time_to_first_token_seconds": FIRST_TOKEN,
            "inter_token_latency_seconds": NEXT_TOKEN,
            "request_time_per_output_token_seconds": NEXT_TOKEN,
            "e2e_request_latency_seconds": REQUEST,
            **{f"request_{part}_time_seconds": REQUEST for part in ("queue", "prefill", "decode", "inference")},
            **{f"request_{part}_tokens": lengths for part in ("prompt", "generation", "max_num_generation")},
            "request_params_max_tokens": lengths,
            "request_params_n": (1, 2, 5, 10, 20),
            "iteration_tokens_total": (1, *(2**power for power in range(3, 15))),
        }
        self._histograms = {name: Histogram(each) for name, each in bounds.items()}
        self._counts, self._logged = Counter[str](), Counter[str]()
        self._reasons = Counter(dict.fromkeys(("stop", "length", "abort", "error"), 0))
        self._last = Step(0, (0, 0, 0, 0))
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def count_step(self, step: Step) -> None:
        if step.rows:
            tokens = len(step.labels) - step.labels.count(-1)  # beams count when their search ends
            self._counts["generation_tokens"] += tokens
            self._histograms["iteration_tokens_total"].observe(step.rows)
            self._histograms["inter_token_latency_seconds"].observe(
                step.time - self._last.time, tokens - len(step.began)
            )
        self._last = step

    def count_prompt(self, tokens: int, cached: int, times: Times) -> None:
        self._counts.update(
            prompt_tokens=tokens, prefix_cache_queries=tokens, prompt_tokens_cached=cached, prefix_cache_hits=cached
        )
        self._observe(
            time_to_first_token_seconds=times.first_token - times.arrived,
            request_queue_time_seconds=times.seated - times.arrived,
            request_prefill_time_seconds=times.first_token - times.seated,
            request_prompt_tokens=tokens,
        )

    def count_choice(self, reason: str, tokens: int, times: Times, now: float) -> None:
        self._reasons[reason] += 1
        self._observe(
            e2e_request_latency_seconds=now - times.arrived,
            request_inference_time_seconds=now - times.seated,
            request_decode_time_seconds=now - times.first_token,
            request_time_per_output_token_seconds=(now - times.first_token) / max(tokens - 1, 1),
            request_generation_tokens=tokens,
        )

    def count_request(self, n: int, max_tokens: int, longest: int) -> None:
        self._observe(
            request_params_n=n, request_params_max_tokens=max_tokens, request_max_num_generation_tokens=longest
        )

    def count_unfinished(self, reason: str, choices: int) -> None:
        self._reasons[reason] += choices

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def log(self, seconds: float) -> None:
        """One line on the time since the last, unless nothing happened."""
        since, self._logged = self._counts - self._logged, self._counts.copy()
        if since:
            running, waiting, usage, _ = self._last.load
            logger.info(
                "%.0f prompt and %.0f generated tok/s; %d running, %d waiting; KV cache %.0f%% in use",
                *(
                    since["prompt_tokens"] / seconds,
                    since["generation_tokens"] / seconds,
                    running,
                    waiting,
                    100 * usage,
                ),
            )

    def collect(self) -> Iterator[Metric]:
        names, values = list(self._labels), list(self._labels.values())
        *levels, preemptions = self._last.load
        counts = {name: self._counts[name] for name in COUNTERS} | {"num_preemptions": preemptions}
        for kind, figures in (
            (GaugeMetricFamily, zip(GAUGES, levels, strict=True)),
            (CounterMetricFamily, counts.items()),
        ):
            for name, figure in figures:
                yield _with(kind(f"vllm:{name}", name.replace("_", " "), labels=names), values, figure)
        reasons = CounterMetricFamily("vllm:request_success", "ended choices", labels=[*names, "finished_reason"])
        for reason, count in self._reasons.items():
            reasons.add_metric([*values, reason], count)
        yield reasons
        capacity = self._ready.capacity
        facts = {"engine": "0", "block_size": str(capacity.page_size), "num_gpu_blocks": str(capacity.pages)}
        yield _with(GaugeMetricFamily("vllm:cache_config_info", "the KV cache", labels=[*facts]), [*facts.values()], 1)
        for name, each in self._histograms.items():
            bounds = [*map(str, map(float, each.bounds)), "+Inf"]
            buckets = list(zip(bounds, itertools.accumulate(each.counts), strict=True))
            yield _with(
                HistogramMetricFamily(f"vllm:{name}", name.replace("_", " "), labels=names), values, buckets, each.total
            )

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self._histograms[name].observe(value)


def _with(family: Metric, *sample: object) -> Metric:
    family.add_metric(*sample)  # type: ignore[attr-defined]
    return family
