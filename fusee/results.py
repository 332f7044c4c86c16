"""Put together what `LLM` returns."""

from collections.abc import Callable
from typing import NamedTuple

from fusee.collector import collector_paused
from fusee.generation import Generation
from fusee.inputs.output_text import OutputText
from fusee.inputs.prompts import Prompt
from fusee.outputs import BeamSearchOutput, BeamSearchSequence, CompletionOutput, Logprob, RequestOutput
from fusee.runtime.beam_search import BeamSearch
from fusee.runtime.request import Request


class Choice(NamedTuple):
    request: Request
    text: OutputText
    logprobs: list[dict[int, Logprob]]  # of its first tokens

    def settle(self) -> list[int]:
        """Complete a finished choice's text, and return its tokens."""
        tokens: list[int] = self.request.tokens[self.request.prompt_length :].tolist()
        self.text.finish(tokens[self.text.count :], self.request.end_token is not None)
        return tokens


def watcher(generation: Generation, choice: Choice, reads_text: bool) -> Callable[[int], bool] | None:
    """What is done for each token as it comes, and so while the card works on the next."""
    push, scores, made = choice.text.push if reads_text else None, choice.request.scores, choice.logprobs

    def watch(token: int) -> bool:
        made.append(generation.logprobs(scores[-1].listed()))
        return push is not None and push(token)

    return push if choice.request.logprobs is None else watch


@collector_paused()
def request_output(generation: Generation, name: str, prompt: Prompt, choices: list[Choice]) -> RequestOutput:
    completions, first = [_completion(generation, *each) for each in enumerate(choices)], choices[0].request
    scores = [None, *(generation.logprobs(each.listed()) for each in first.prompt_scores)]
    asked = None if first.prompt_logprobs is None else scores
    return RequestOutput(name, prompt.text, prompt.tokens.tolist(), asked, completions, True, first.cached_tokens or 0)


@collector_paused()
def beam_output(generation: Generation, prompt: Prompt, search: BeamSearch) -> BeamSearchOutput:
    sequences = []
    made: dict[int, dict[int, Logprob]] = {}  # beams have most of their way in common
    for path in [beam.path() for beam in search.result()] or [[]]:
        made |= {id(beam): generation.logprobs(beam.scores()) for beam in path if id(beam) not in made}
        tokens = prompt.tokens.tolist() + [beam.token for beam in path]
        end = tokens[-1] if path and path[-1].ended else None
        tokens = tokens if end is None or search.asked.include_stop_str_in_output else tokens[:-1]
        scores, total = [made[id(beam)] for beam in path], path[-1].logprob if path else 0.0
        reason = str(search.finish_reason) if end is None else "stop"
        sequences.append(BeamSearchSequence(tokens, scores, total, "", reason, end))
    texts = generation.reader.tokenizer.backend.decode_batch([each.tokens for each in sequences], False)  # in parallel
    for sequence, text in zip(sequences, texts, strict=True):
        sequence.text = text
    return BeamSearchOutput(sequences)


def _completion(generation: Generation, index: int, choice: Choice) -> CompletionOutput:
    request, tokens = choice.request, choice.settle()
    completion = CompletionOutput(index, "".join(choice.text.pieces), tokens, None, None, request.finish_reason)
    completion.stop_reason = generation.stop_reason(choice.text, request.end_token)
    if request.logprobs is not None:
        rest = (generation.logprobs(scores.listed()) for scores in request.scores[len(choice.logprobs) :])
        completion.logprobs = [*choice.logprobs, *rest]
        completion.cumulative_logprob = sum(scores.values.item(0) for scores in request.scores)
    return completion
