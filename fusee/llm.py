"""vLLM's offline interface."""

import contextlib
import dataclasses
import functools
import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Self

from tqdm.auto import tqdm

from fusee import vllm_arguments
from fusee.collector import collector_paused
from fusee.config import Settings
from fusee.errors import EngineError, RequestError
from fusee.feeding import Waiting, fetch_all, in_turn, read_ahead
from fusee.generation import Checked, Generation
from fusee.inputs.chat import Conversation, Rendered
from fusee.inputs.media_parts import media_data
from fusee.inputs.prompts import Prompt, PromptType
from fusee.inputs.tokenizer import transformers_tokenizer
from fusee.outputs import BeamSearchOutput, RequestOutput
from fusee.results import Choice, beam_output, request_output, watcher
from fusee.sampling_params import BeamSearchParams, SamplingParams
from fusee.startup import start

type Parameters = SamplingParams | Sequence[SamplingParams] | None
type Progress = bool | Callable[..., Any]


class LLM:
    """Compiles a model, and generates from it. The keyword arguments are the fields of `fusee.config.Settings`."""

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        known = {field.name for field in dataclasses.fields(Settings)}
        vllm_arguments.ENGINE.screen({name: value for name, value in arguments.items() if name not in known})
        self.settings = Settings(os.fspath(model), **{name: arguments[name] for name in known.intersection(arguments)})
        self.engine, self.reader, self.checkpoint, self.program, *_ = started = start(self.settings)
        self._finalizer = weakref.finalize(self, self.engine.close)
        if started.media:
            from fusee.models.preparer import Preparer

            try:
                prepare = Preparer(started.media, self.settings.mm_processor_kwargs)
            except BaseException:
                self.close()
                raise
            self.reader = self.reader.with_media(
                started.media.form, self.settings, prepare, self.engine.runner.capacity.longest_beside
            )
        self._generation = Generation(self.settings, self.reader, self.engine.end_tokens, self.engine.token_limit)
        self._grammars, self._request_ids = functools.cache(started.make_grammars), itertools.count()
        self._defaults = self.checkpoint.sampling_defaults(self.settings)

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
        return self._run(read_ahead(self.reader.begin(_listed(prompts))), sampling_params, use_tqdm)

    def beam_search(
        self, prompts: Iterable[PromptType], params: BeamSearchParams, *, use_tqdm: Progress = False, **others: Any
    ) -> list[BeamSearchOutput]:
        """The `beam_width` likeliest continuations that the search finds for each prompt."""
        vllm_arguments.CALL.screen(others)
        if not isinstance(params, BeamSearchParams):
            raise RequestError(f"params must be fusee's BeamSearchParams, not {params!r:.60}.")
        self._generation.check_beams()
        read, outputs = read_ahead(self.reader.begin(_listed(prompts))), []
        orders = (self._generation.order(each.prompt, params.max_tokens, seed=0) for each in read)
        searches = [order.search(params, self.engine.end_tokens, self.engine.token_limit) for order in orders]
        with (
            _progress(use_tqdm, len(read)) as advance,
            in_turn(self.engine, read, [[each] for each in searches]) as done,
        ):
            for prompt, search in zip(done, searches, strict=True):
                outputs.append(beam_output(self._generation, prompt, search))
                advance(1)
        return outputs

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Parameters = None,
        use_tqdm: Progress = True,
        *,
        chat_template: str | None = None,
        chat_template_content_format: str | None = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of several."""
        vllm_arguments.CALL.screen(others)
        options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Any = messages if several else [messages]
        variables = {**options, "tools": tools, **(chat_template_kwargs or {})}
        form = chat_template_content_format or "auto"
        chats = [self.reader.render(each, chat_template, form, variables) for each in conversations]
        return self._run(self._chat_prompts(chats, mm_processor_kwargs), sampling_params, use_tqdm)

    def stream(self, prompt: PromptType | Conversation, sampling_params: SamplingParams | None = None) -> Iterator[str]:
        """Yield the text for one prompt or one conversation as it is generated. This is not in vLLM."""
        given: Any = prompt
        if isinstance(given, list | tuple) and given and isinstance(given[0], Mapping):
            chat = self.reader.render(given, None, "auto", {"add_generation_prompt": True})
            read = self._chat_prompts([chat], None)[0].prompt
        else:
            (read,) = self.reader.read([given])
        checked = self._generation.check(sampling_params or self.get_default_sampling_params())
        if checked.parameters.n > 1:
            raise RequestError("stream gives one text, so n must be 1.")
        (choice,), given_out, finished = self._begin(read, checked, streams=True), 0, False
        try:
            self.engine.add([choice.request])
            while not finished:
                self.engine.step()
                if finished := self.engine.is_finished(choice.request):
                    choice.settle()
                pieces = choice.text.pieces[given_out:]
                given_out += len(pieces)
                yield from filter(None, pieces)
        finally:
            self.engine.abort([choice.request])
        if choice.request.finish_reason == "error":
            raise EngineError("No token could be sampled: the logits were not finite, or all were barred.")
        if choice.request.finish_reason == "abort":
            raise EngineError("This stream was cut off when another call to the engine was interrupted.")

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call with no parameters uses: the model's own, unless `generation_config` is "vllm"."""
        return SamplingParams(**self._defaults)

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer for this model. The engine does not use it, so changing it has no effect."""
        return self._transformers_tokenizer

    @functools.cached_property
    def _transformers_tokenizer(self) -> Any:
        source = self.checkpoint.tokenizer_folder, self.checkpoint.tokenizer_kind
        return transformers_tokenizer(*source, bool(self.settings.trust_remote_code))

    @property
    def has_chat_template(self) -> bool:
        return "default" in self.reader.tokenizer.chat_templates

    def close(self) -> None:
        """Free the weights and the KV cache now. Safe to repeat."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _chat_prompts(self, chats: Sequence[Rendered], options: Mapping[str, Any] | None) -> list[Waiting]:
        fetched = fetch_all([each.parts for each in chats], self.settings.allowed_media_domains)
        media = (media_data(each.parts, fetched, self.settings.allowed_local_media_path) for each in chats)
        prompts = [
            chat.fields | {"multi_modal_data": data, "mm_processor_kwargs": options}
            for chat, data in zip(chats, media, strict=True)
        ]
        return read_ahead(self.reader.begin(prompts, add_special_tokens=False))  # the template has written them

    def _run(self, prompts: list[Waiting], parameters: Parameters, use_tqdm: Progress) -> list[RequestOutput]:
        if not isinstance(parameters, Sequence):
            parameters = [parameters or self.get_default_sampling_params()] * len(prompts)
        if len(parameters) != len(prompts):
            raise RequestError(f"There are {len(prompts)} prompts, but {len(parameters)} sampling parameters.")
        with collector_paused():
            checked = {key: self._generation.check(each) for key, each in {id(one): one for one in parameters}.items()}
            pairs = zip(prompts, parameters, strict=True)
            groups = [self._begin(read.prompt, checked[id(each)]) for read, each in pairs]
        outputs = []
        requests = [[choice.request for choice in choices] for choices in groups]
        with _progress(use_tqdm, len(prompts)) as advance, in_turn(self.engine, prompts, requests) as done:
            # Requests start in order, so most outputs are put together while the card works on later ones.
            for prompt, choices in zip(done, groups, strict=True):
                outputs.append(request_output(self._generation, str(next(self._request_ids)), prompt, choices))
                advance(1)
        return outputs

    def _begin(self, prompt: Prompt, checked: Checked, streams: bool = False) -> list[Choice]:
        parameters, sampling, grammar = checked
        order = self._generation.order(prompt, parameters.max_tokens, parameters.seed)
        requests = order.requests(
            parameters.n, sampling, None if grammar is None else self._grammars().compile(grammar)
        )
        choices = [Choice(request, self._generation.text(prompt, parameters), []) for request in requests]
        for choice in choices:
            choice.request.watcher = watcher(self._generation, choice, streams or bool(parameters.stop))
        return choices


@contextlib.contextmanager
def _progress(use_tqdm: Progress, total: int) -> Iterator[Callable[[int], object]]:
    if not use_tqdm:
        yield int
        return
    make_bar = use_tqdm if callable(use_tqdm) else tqdm
    with contextlib.closing(make_bar(total=total, desc="Processed prompts", dynamic_ncols=True)) as bar:
        yield bar.update


def _listed(prompts: object) -> list[Any]:
    if not isinstance(prompts, Iterable):
        raise RequestError(f"prompts must be a prompt or a list of them, not {prompts!r:.60}.")
    listed = [prompts] if isinstance(prompts, str | bytes | Mapping) else list(prompts)
    return [listed] if listed and isinstance(listed[0], Integral) else listed  # one prompt may be bare token ids
