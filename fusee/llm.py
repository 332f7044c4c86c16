"""vLLM's offline interface."""

import dataclasses
import functools
import itertools
import os
import random
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Self, TypeAlias

from tqdm.auto import tqdm

from fusee import vllm_arguments
from fusee.config import Settings
from fusee.errors import EngineError, RequestError
from fusee.inputs.chat import Conversation, render_chat
from fusee.inputs.detokenizer import Detokenizer
from fusee.inputs.prompts import Prompt, PromptType
from fusee.inputs.tokenizer import Tokenizer, transformers_tokenizer
from fusee.outputs import CompletionOutput, Logprob, RequestOutput
from fusee.runtime.request import Request, Scores
from fusee.sampling_params import SamplingParams
from fusee.startup import start

Parameters: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
Progress: TypeAlias = bool | Callable[..., Any]

COLDEST = 1e-5  # a lower temperature is greedy, as in vLLM


class LLM:
    """Compiles a model, and generates from it. The keyword arguments are the fields of `fusee.config.Settings`."""

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        known = {field.name for field in dataclasses.fields(Settings)}
        vllm_arguments.ENGINE.screen({name: value for name, value in arguments.items() if name not in known})
        self.settings = Settings(os.fspath(model), **{name: arguments[name] for name in known.intersection(arguments)})
        self.engine, self._reader, self._folder = start(self.settings)
        self._finalizer = weakref.finalize(self, self.engine.close)
        self._seeds = random.Random(self.settings.seed)
        self._request_ids = itertools.count()
        self._token_text = functools.cache(functools.partial(_token_text, self._reader.tokenizer))

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: Parameters = None,
        *,
        use_tqdm: Progress = True,
        **others: Any,
    ) -> list[RequestOutput]:
        """Continue each prompt. If any prompt is refused, none is run."""
        vllm_arguments.CALL.screen(others)
        listed: list[Any] = [prompts] if isinstance(prompts, str | bytes | Mapping) else _listed(prompts)
        if listed and isinstance(listed[0], Integral):  # one prompt, as token ids
            listed = [listed]
        return self._run(self._reader.read(listed), sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Parameters = None,
        use_tqdm: Progress = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of several."""
        vllm_arguments.CALL.screen(others)
        if add_generation_prompt and continue_final_message:
            raise RequestError("continue_final_message needs add_generation_prompt=False.")
        options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Any = messages if several else [messages]
        prompts = self._chat_prompts(
            conversations, chat_template, {**options, "tools": tools, **(chat_template_kwargs or {})}
        )
        return self._run(prompts, sampling_params, use_tqdm)

    def stream(self, prompt: PromptType | Conversation, sampling_params: SamplingParams | None = None) -> Iterator[str]:
        """Yield the text for one prompt or one conversation as it is generated. This is not in vLLM."""
        given: Any = prompt
        if isinstance(given, list | tuple) and given and isinstance(given[0], Mapping):
            (read,) = self._chat_prompts([given], None, {"add_generation_prompt": True})
        else:
            (read,) = self._reader.read([given])
        request = self._request(read, sampling_params or SamplingParams())
        detokenizer, count, finished = Detokenizer(self._reader.tokenizer, read.tokens.tolist()), 0, False
        try:
            self.engine.add([request])
            while not finished:
                self.engine.step()
                tokens, finished = self.engine.generated(request, count)
                count += len(tokens)
                if text := detokenizer.push(_spoken(request, tokens) if finished else tokens, last=finished):
                    yield text
        finally:
            self.engine.abort([request])
        if request.finish_reason == "error":
            raise EngineError("The model's logits were not finite. If its dtype is float16, try bfloat16.")

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer for this model. The engine does not use it, so changing it has no effect."""
        return self._transformers_tokenizer

    @functools.cached_property
    def _transformers_tokenizer(self) -> Any:
        return transformers_tokenizer(self._folder, bool(self.settings.trust_remote_code))

    @property
    def has_chat_template(self) -> bool:
        return "default" in self._reader.tokenizer.chat_templates

    def close(self) -> None:
        """Free the weights and the KV cache now. Safe to repeat."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _chat_prompts(self, chats: Sequence[Conversation], template: str | None, options: Any) -> list[Prompt]:
        texts = [render_chat(self._reader.tokenizer, chat, template, **options) for chat in chats]
        return self._reader.read(texts, add_special_tokens=False)  # the template has written them

    def _run(self, prompts: list[Prompt], parameters: Parameters, use_tqdm: Progress) -> list[RequestOutput]:
        if not isinstance(parameters, Sequence):
            parameters = [parameters or SamplingParams()] * len(prompts)
        if len(parameters) != len(prompts):
            raise RequestError(f"There are {len(prompts)} prompts, but {len(parameters)} sampling parameters.")
        requests = [self._request(*pair) for pair in zip(prompts, parameters, strict=True)]
        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        bar = make_bar(total=len(requests), desc="Processed prompts", dynamic_ncols=True) if use_tqdm else None
        outputs = []
        try:
            self.engine.add(requests)
            # Requests start in order, so most outputs are put together while the card works on later ones.
            for prompt, request in zip(prompts, requests, strict=True):
                while request.finish_reason is None:
                    self.engine.step()
                outputs.append(self._output(prompt, request))
                if bar is not None:
                    bar.update()
        finally:
            self.engine.abort(requests)
            if bar is not None:
                bar.close()
        return outputs

    def _request(self, prompt: Prompt, parameters: SamplingParams) -> Request:
        if not isinstance(parameters, SamplingParams):
            raise RequestError(f"sampling_params must be fusee's SamplingParams, not {parameters!r:.60}.")
        parameters.check()
        _, vocabulary, longest = self._reader
        most = vocabulary if self.settings.max_logprobs == -1 else min(self.settings.max_logprobs, vocabulary)
        logprobs = vocabulary if parameters.logprobs == -1 else parameters.logprobs
        if logprobs is not None and logprobs > most:
            raise RequestError(f"logprobs asks for {logprobs} tokens, and max_logprobs allows {most}.")
        return Request(
            prompt.tokens,
            limit=min(len(prompt.tokens) + int(parameters.max_tokens or longest), longest),
            temperature=parameters.temperature if parameters.temperature >= COLDEST else 0.0,
            seed=self._seeds.getrandbits(64) if parameters.seed is None else int(parameters.seed) % 2**64,
            ignore_eos=parameters.ignore_eos,
            logprobs=logprobs,
        )

    def _output(self, prompt: Prompt, request: Request) -> RequestOutput:
        tokenizer, prompt_tokens = self._reader.tokenizer, prompt.tokens.tolist()
        tokens, _ = self.engine.generated(request, 0)
        text = Detokenizer(tokenizer, prompt_tokens).push(_spoken(request, tokens), last=True)
        completion = CompletionOutput(0, text, tokens, None, None, request.finish_reason)
        if request.finish_reason == "stop" and tokens[-1] != tokenizer.special_token_id("eos_token"):
            completion.stop_reason = tokens[-1]
        if request.logprobs is not None:
            completion.logprobs = [self._logprobs(scores) for scores in request.scores]
            completion.cumulative_logprob = sum(float(scores.values[0]) for scores in request.scores)
        name = str(next(self._request_ids))
        return RequestOutput(name, prompt.text, prompt_tokens, None, [completion], True, request.cached_tokens or 0)

    def _logprobs(self, scores: Scores) -> dict[int, Logprob]:
        ranks = [scores.rank, *range(1, len(scores.tokens))]
        entries = zip(scores.tokens.tolist(), scores.values.tolist(), ranks, strict=True)
        return {token: Logprob(value, rank, self._token_text(token)) for token, value, rank in entries}


def _listed(prompts: object) -> list[Any]:
    if not isinstance(prompts, Iterable):
        raise RequestError(f"prompts must be a prompt or a list of them, not {prompts!r:.60}.")
    return list(prompts)


def _spoken(request: Request, last_tokens: list[int]) -> list[int]:
    """The end token counts among the output's ids, but is no part of its text."""
    return last_tokens[:-1] if request.finish_reason == "stop" else last_tokens


def _token_text(tokenizer: Tokenizer, token: int) -> str:
    return tokenizer.decode([token], skip_special_tokens=False)
