"""The scheduler against a device that checks every read: each cache slot remembers what was written to it."""

import zlib
from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as some

from fusee.config import Settings
from fusee.kernels import step_inputs as fields
from fusee.runtime.beam_search import BeamSearch
from fusee.runtime.block_pool import NO_PAGE, BlockPool
from fusee.runtime.engine import Engine
from fusee.runtime.page_tables import Capacity
from fusee.runtime.request import Request
from fusee.runtime.runner import StepResult
from fusee.sampling_params import BeamSearchParams

END, VOCABULARY, LONGEST = 0, 9, 48


def next_token(tokens, span):
    """The model: a hash of the last `span` tokens."""
    return zlib.crc32(bytes(tokens[-span:])) % VOCABULARY


class CheckingRunner:
    def __init__(self, capacity):
        self.capacity, self.slots, self.last_sampled = capacity, {}, {}
        self.span = min(window or LONGEST for window in capacity.windows)
        self.rows, self.sampled_after = 0, set()

    def run_body(self, inputs, page_copies, media):
        size = self.capacity.page_size
        for source, destination in page_copies:
            self.slots |= {destination * size + at: self.slots.get(source * size + at) for at in range(size)}
        fed, positions = inputs[fields.FED_TOKENS.name][0].tolist(), inputs[fields.POSITIONS.name][0].tolist()
        tokens = [token if token >= 0 else self.last_sampled[-1 - token] for token in fed]
        tiles = [*inputs[fields.DECODE_TILES.name].tolist(), *inputs[fields.PREFILL_TILES.name].tolist()]
        assert len(tokens) == sum(tile[1] for tile in tiles) <= self.capacity.max_tokens
        self.rows += len(tokens)
        for group in range(len(self.capacity.windows)):
            slots = inputs[fields.cache_slots(group).name].tolist()
            assert len(set(slots)) == len(slots) and min(slots) >= self.capacity.page_size
            self.slots |= {slot: (group, positions[row], tokens[row]) for row, slot in enumerate(slots)}
        contexts = {
            row + offset: self.read(inputs[fields.PAGE_TABLES.name][table:], position + offset)
            for row, count, position, table in tiles
            for offset in range(count)
        }
        sampled = [next_token(contexts[row], self.span) for row in inputs[fields.SAMPLE_ROWS.name].tolist()]
        self.sampled_after |= {tuple(contexts[row][-self.span :]) for row in inputs[fields.SAMPLE_ROWS.name].tolist()}
        self.last_sampled |= zip(inputs[fields.SAMPLE_SEATS.name].tolist(), sampled, strict=True)
        self.result = StepResult(np.array(sampled, np.int32))

    def run_tail(self, edits, masks, scoring):
        return lambda result=self.result: result

    def read(self, table, position):
        size, windows, seen = self.capacity.page_size, self.capacity.windows, {}
        for group, window in enumerate(windows):
            for at in range(max(position + 1 - (window or LONGEST), 0), position + 1):
                written = self.slots[table[at // size * len(windows) + group] * size + at % size]
                assert written == (group, at, seen.setdefault(at, written[2]))
        return [seen[at] for at in sorted(seen)]

    def drain(self):
        pass


def alone(request, span):
    tokens = request.tokens[: request.prompt_length].tolist()
    while len(tokens) < request.limit:
        tokens.append(next_token(tokens, span))
        if tokens[-1] == END and not request.ignore_eos:
            break
    return tokens


def check_pages(scheduler):
    pool = scheduler.pages.pool
    held = Counter(page for page in scheduler.pages.tables.ravel().tolist() if page != NO_PAGE)
    assert held == {page: count for page, count in enumerate(pool.holders) if count}
    assert len(held) + pool.available == scheduler.capacity.pages - 1


@some.composite
def capacities(draw):
    windows = draw(some.sampled_from([(None,), (None,), (5,), (None, 7), (3, None, 3)]))
    capacity = Capacity(LONGEST, draw(some.integers(1, 5)), draw(some.integers(1, 40)), 4, windows, 0)
    return capacity._replace(pages=capacity.pages_for(LONGEST) + 1 + draw(some.sampled_from([0, 0, 3, 100])))


STEMS = [[1] * LONGEST, [1] * 9 + [2] * 39, list(range(1, 9)) * 6]  # prompts share prefixes
arrivals = some.tuples(
    some.sampled_from(STEMS),
    some.integers(1, LONGEST - 1),  # the prompt's length
    some.integers(1, LONGEST),  # the most new tokens
    some.booleans(),  # ignore the end token
    some.integers(0, 6),  # steps until the next arrival
    some.sampled_from([None] * 5 + [0, 1]),  # an earlier request to abort
)


@given(capacities(), some.booleans(), some.lists(arrivals, min_size=1, max_size=12))
def test_every_request_gets_its_own_tokens_and_no_page_is_lost(capacity, caching, arrivals):
    runner, requests, aborted = CheckingRunner(capacity), [], set()
    engine = Engine(runner, Settings("", enable_prefix_caching=caching), [END], VOCABULARY)
    for stem, length, new, ignore_eos, pause, victim in arrivals:
        requests.append(Request(np.array(stem[:length], np.int32), min(length + new, LONGEST), ignore_eos=ignore_eos))
        engine.add(requests[-1:])
        for _ in range(pause):
            engine.step()
            check_pages(engine._scheduler)
        if victim is not None and (request := requests[-1 - victim % len(requests)]).finish_reason is None:
            engine.abort([request])
            aborted.add(request)
    for request in requests:  # nothing starves: the oldest request computes a token in every step
        for _ in range(LONGEST + 2):
            if request.finish_reason is None:
                engine.step()
                check_pages(engine._scheduler)
        expected = alone(request, runner.span)
        if request in aborted:
            assert (request.finish_reason, request.tokens.tolist()) == ("abort", expected[: len(request.tokens)])
        else:
            assert request.tokens.tolist() == expected
            assert request.finish_reason == ("stop" if expected[-1] == END and not request.ignore_eos else "length")
    assert engine._scheduler.pages.pool.available == capacity.pages - 1


def run(engine, prompts, new, **fields):
    requests = [Request(np.array(prompt, np.int32), len(prompt) + new, ignore_eos=True, **fields) for prompt in prompts]
    engine.add(requests)
    while any(request.finish_reason is None for request in requests):
        engine.step()
    return requests


def test_a_prefix_is_computed_once_even_within_a_step_and_generated_tokens_are_cached_too():
    runner = CheckingRunner(Capacity(LONGEST, 4, 64, 4, (None,), 50))
    engine = Engine(runner, Settings(""), [], VOCABULARY)
    first, second = run(engine, [[1] * 16 + [2], [1] * 16 + [3]], 9)
    assert (first.cached_tokens, second.cached_tokens, runner.rows) == (0, 16, 17 + 1 + 2 * 8)
    assert run(engine, [first.tokens.tolist()], 1)[0].cached_tokens == 24


class ScriptedSearch(BeamSearch):
    """Branches as it is told, and checks what each beam sampled against the beam's own history."""

    def __init__(self, prompt, rounds, runner):
        first = Request(np.array(prompt, np.int32), LONGEST)
        super().__init__(first, BeamSearchParams(2, 1), [], VOCABULARY)
        self.beams, self.rounds, self.runner = [prompt], list(rounds), runner

    def select(self):
        assert all(tuple(beam[-self.runner.span :]) in self.runner.sampled_after for beam in self.beams)
        choices = [(pick % len(self.beams), pick % VOCABULARY) for pick in (self.rounds.pop(0) if self.rounds else [])]
        self.beams = [[*self.beams[parent], token] for parent, token in choices]
        self.finish_reason = None if choices else "length"
        return choices


searches = some.lists(some.lists(some.integers(0, 99), min_size=1, max_size=5), max_size=20)


@given(capacities(), some.booleans(), some.lists(searches, min_size=1, max_size=3), some.integers(0, 3))
def test_beams_read_their_own_history_however_few_the_seats_and_pages(capacity, caching, scripts, others):
    runner = CheckingRunner(capacity)
    engine = Engine(runner, Settings("", enable_prefix_caching=caching), [], VOCABULARY)
    plain = [Request(np.array([index] * 7, np.int32), 30, ignore_eos=True) for index in range(others)]
    work = [
        *plain[:1],
        *(ScriptedSearch([1, 2, index], each, runner) for index, each in enumerate(scripts)),
        *plain[1:],
    ]
    engine.add(work)
    for _ in range(10000):
        if all(each.finish_reason for each in work):
            break
        engine.step()
        check_pages(engine._scheduler)
    assert {each.finish_reason for each in work} == {"length"} and engine.load[:3] == (0, 0, 0)
    assert all(request.tokens.tolist() == alone(request, runner.span) for request in plain)


def test_with_room_a_beam_computes_one_row_a_round_and_an_aborted_search_leaves_nothing():
    runner, rounds = CheckingRunner(Capacity(LONGEST, 4, 64, 4, (None,), 50)), [[0, 1, 2, 3], *[[1, 5, 2, 9]] * 12]
    engine = Engine(runner, Settings("", enable_prefix_caching=False), [], VOCABULARY)
    engine.add([search := ScriptedSearch([1, 2, 3], rounds, runner)])
    for _ in range(10):
        engine.step()
    assert runner.rows == 3 + 9 * 4
    engine.abort([search])
    assert (engine.load[:3], search.finish_reason) == ((0, 0, 0), "abort")


def test_only_requests_with_the_same_salt_share_pages():
    engine = Engine(CheckingRunner(Capacity(LONGEST, 4, 64, 4, (None,), 50)), Settings(""), [], VOCABULARY)
    assert [run(engine, [[1] * 17], 1, salt=salt * 32)[0].cached_tokens for salt in (b"a", b"b", b"a")] == [0, 0, 16]


def test_a_window_holds_few_pages_however_long_the_request():
    capacity = Capacity(LONGEST, 1, 4, 4, (5,), 0)
    assert capacity.pages_for(LONGEST) == 4
    engine = Engine(CheckingRunner(capacity._replace(pages=5)), Settings(""), [], VOCABULARY)
    assert len(run(engine, [[1] * 20], 28)[0].tokens) == LONGEST


@given(some.lists(some.tuples(some.sampled_from(["allocate", "release", "publish", "share"]), some.integers(0, 5))))
def test_the_pool_never_hands_out_a_held_page_or_a_stale_one(actions):
    pool, held, content = BlockPool(5), [], {}
    for action, number in actions:
        if action == "allocate" and pool.available:
            page = pool.allocate()
            assert page != NO_PAGE and page not in held
            held.append(page)
            content[page] = None
        elif action == "release" and held:
            pool.release([held.pop(number % len(held))])
        elif action == "publish" and held and content[held[-1]] is None:
            content[held[-1]] = number
            pool.publish(number, held[-1])
        elif action == "share" and (page := pool.find(number)):
            assert content[page] == number
            pool.share([page])
            held.append(page)
        assert pool.available == 4 - len(set(held))


def test_steps_are_short_only_while_a_request_is_decoding():
    runner = CheckingRunner(Capacity(LONGEST, 4, 64, 4, (None,), 50))
    engine = Engine(runner, Settings("", enable_prefix_caching=False), [], VOCABULARY, gentle_rows=8)
    first, second = (Request(np.ones(20, np.int32), 20 + count, ignore_eos=True) for count in (3, 1))
    engine.add([first])
    engine.step()
    engine.add([second])
    assert [engine.step().rows for _ in range(4)] == [20, 1 + 7, 1 + 7, 6]
