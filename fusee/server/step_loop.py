"""The engine's process: take orders from a socket, run steps, and send back what each gave."""

import contextlib
import functools
import select
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from fusee.collector import resume_collector
from fusee.config import Settings
from fusee.errors import FuseeError, RequestError
from fusee.framing import Line
from fusee.runtime.beam_search import BeamSearch
from fusee.runtime.engine import Progress, Work
from fusee.runtime.request import Request
from fusee.sampling_params import SamplingParams
from fusee.server.messages import Abort, Began, Ended, Failed, Ready, Refused, Step, Submit, ToEngine, TokenizerFiles
from fusee.startup import Started, start

IDLE_SECONDS = 1.0
GENTLE_ROWS = 1280  # in a step beside streams, which all pause for as long as it takes
PATIENCE_MILLISECONDS = 1  # for the rest of a message. One with pixels would else take a step for each piece.


def run_engine(settings: Settings, connection: socket.socket) -> None:
    line = Line(connection, ToEngine)
    try:
        gentle_rows = 0 if settings.max_num_batched_tokens else GENTLE_ROWS
        started = start(settings, lambda files, media: line.send(TokenizerFiles(dict(files), media)), gentle_rows)
        SamplingParams(**(defaults := started.checkpoint.sampling_defaults(settings)))
    except FuseeError as error:
        line.send(Failed(str(error).encode(errors="replace").decode()))
        return
    resume_collector()
    engine, runner, vocabulary = started.engine, started.engine.runner, started.reader.vocabulary
    line.send(Ready(vocabulary, runner.capacity, engine.token_limit, engine.end_tokens, defaults, runner.on_gpu))
    with contextlib.suppress(ConnectionError):
        StepLoop(started, line).run()


class StepLoop:
    def __init__(self, started: Started, line: Line) -> None:
        self._engine, self._line, self._check_ranks = started.engine, line, started.check_ranks
        self._poll = select.poll()
        self._poll.register(line.socket, select.POLLIN)
        self._grammars, self._grammars_tried = functools.cache(started.make_grammars), False
        self._compilers = ThreadPoolExecutor(4)  # llguidance compiles outside Python's lock
        self._compiling: dict[int, tuple[Submit, Future[Any]]] = {}  # by first label
        self._work: dict[int, Work] = {}
        self._unannounced: set[int] = set()  # requests that have no token yet
        self._scored: dict[int, int] = {}  # work whose log-probabilities are sent: how many of the likeliest

    def run(self) -> None:
        while True:
            self._receive(0 if self._work else 0.001 if self._compiling else IDLE_SECONDS)
            for label in [label for label, (_, future) in self._compiling.items() if future.done()]:
                submit, compiled = self._compiling.pop(label)
                with self._refusing(submit):
                    self._accept(submit, compiled.result())
            progress = self._engine.step()
            step = Step(time.monotonic(), self._engine.load)
            if progress:
                self._report(progress, step)
            self._line.send(step)

    def _receive(self, seconds: float) -> None:
        if not self._poll.poll(1000 * seconds):
            if seconds == IDLE_SECONDS:
                self._while_idle()
            return
        self._line.read_some()
        while not self._line.arrived and self._poll.poll(PATIENCE_MILLISECONDS):
            self._line.read_some()
        aborted = []
        while self._line.arrived:
            if isinstance(message := self._line.receive(), Abort):
                aborted += message.labels
            elif message.grammar is None:
                self._accept(message, None)
            else:
                self._compile(message)
        self._engine.abort([work for label in aborted if (work := self._forget(label))])

    def _while_idle(self) -> None:
        self._check_ranks()
        if not self._grammars_tried:  # now, since it would stop every stream
            self._grammars_tried = True
            with contextlib.suppress(RequestError):
                self._grammars()

    def _compile(self, submit: Submit) -> None:
        with self._refusing(submit):
            compiled = self._compilers.submit(self._grammars().compile, submit.grammar or "", submit.thinking)
            self._compiling[submit.label] = submit, compiled

    @contextlib.contextmanager
    def _refusing(self, submit: Submit) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            self._line.send(Refused(submit.label, str(error)))

    def _accept(self, submit: Submit, constrain: Callable[[], Any] | None) -> None:
        engine = self._engine
        for first, order in zip(submit.labels[:: submit.count], submit.orders, strict=True):
            if (top := submit.sampling.logprobs) is not None:
                self._scored |= dict.fromkeys(range(first, first + (1 if submit.beams else submit.count)), top)
            if submit.beams:
                search = self._work[first] = order.search(submit.beams, engine.end_tokens, engine.token_limit)
                search.label = first
                engine.add([search])
                continue
            requests = order.requests(submit.count, submit.sampling, constrain)
            for label, request in enumerate(requests, first):
                request.label, self._work[label] = label, request
                self._unannounced.add(label)
            engine.add(requests)

    def _forget(self, label: int) -> Work | None:
        if compiling := self._compiling.pop(label, None):
            compiling[1].cancel()
        self._unannounced.discard(label)
        self._scored.pop(label, None)
        return self._work.pop(label, None)

    def _report(self, progress: Progress, step: Step) -> None:
        step.labels, step.tokens, step.rows = progress.labels.tolist(), progress.tokens.tolist(), progress.rows
        for label in self._unannounced.intersection(step.labels) if self._unannounced else ():
            self._unannounced.remove(label)
            if isinstance(request := self._work[label], Request):
                scores = [each.listed() for each in request.prompt_scores]
                step.began.append(Began(label, request.cached_tokens or 0, request.seated_at, scores))
        for label in self._scored.keys() & step.labels if self._scored else ():
            if isinstance(request := self._work[label], Request) and request.scores:
                step.scores.append((label, request.scores.pop().listed()))
        for work in progress.finished:
            if isinstance(work, Request):
                problem = work.constraint.problem if work.constraint and work.finish_reason == "error" else None
                step.ended.append(Ended(work.label, str(work.finish_reason), work.end_token is not None, problem))
            else:
                _report_beams(work, step, self._scored.get(work.label))
            self._forget(work.label)


def _report_beams(search: BeamSearch, step: Step, top: int | None) -> None:
    """Each beam as a choice whose tokens all came in this step."""
    beams, first = search.result(), search.first
    if search.finish_reason == "error" or len(beams) < search.asked.beam_width:
        step.ended.append(Ended(search.label, "error", False))
        return
    for label, beam in enumerate(beams, search.label):
        path = beam.path()
        step.began.append(Began(label, first.cached_tokens or 0, first.seated_at, []))
        step.labels += [label] * len(path)
        step.tokens += [each.token for each in path]
        if top is not None:  # a beam has twice the width in candidates, and sending all would stall other streams
            scores = (each.scores() for each in path)
            step.scores += [(label, (tokens[: top + 1], values[: top + 1], rank)) for tokens, values, rank in scores]
        step.ended.append(Ended(label, "stop" if beam.ended else "length", beam.ended))
