"""From settings to a running engine. This is where the cache, the compiler and the runtime meet."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fusee.cache.artifact import REPORT, open_artifact
from fusee.cache.codec import decode, encode
from fusee.cache.entry import Entry
from fusee.cache.keys import differences, program_key, tokenizer_key
from fusee.cache.store import PROGRAM, TOKENIZER, Store
from fusee.collector import collector_paused
from fusee.config import PLAIN, Settings
from fusee.errors import SettingsError
from fusee.inputs import tokenizer as tokenizing
from fusee.inputs.media_items import MediaOrigin
from fusee.inputs.prompts import PromptReader
from fusee.models.checkpoint import Checkpoint, open_checkpoint
from fusee.models.encoder import FamilyEncoder
from fusee.models.jobs import make_job
from fusee.program.job import Job
from fusee.program.program import Program
from fusee.program.targets import find_target
from fusee.runtime import torchrun
from fusee.runtime.engine import Engine
from fusee.runtime.runners import make_runner
from fusee.torch_modes import MODULES_LOCK, plain_thread_modes

if TYPE_CHECKING:
    from fusee.runtime.grammar import Grammars


class Started(NamedTuple):
    engine: Engine
    reader: PromptReader  # of text alone
    checkpoint: Checkpoint
    program: Program
    media: MediaOrigin | None
    check_ranks: Callable[[], object]  # raises if one has died

    def make_grammars(self) -> "Grammars":
        from fusee.runtime.grammar import Grammars

        tokenizer, vocabulary, *_ = self.reader
        size = max(vocabulary, tokenizer.id_limit)
        return Grammars(tokenizer.backend.to_str(), size, self.engine.end_tokens, self.engine.token_limit)


def start(
    settings: Settings,
    announce: Callable[[Mapping[str, bytes], MediaOrigin | None], object] | None = None,
    gentle_rows: int = 0,
) -> Started:
    """`announce` is given the tokenizer's files, and what media need, before the weights are loaded."""
    follow_unless_first(settings)
    ranks = settings.tensor_parallel_size or 1
    if settings.device_ids is not None and ranks == 1 and list(settings.device_ids) != [0]:
        raise SettingsError("device_ids is for several ranks. Choose a single GPU with CUDA_VISIBLE_DEVICES.")
    with MODULES_LOCK, collector_paused(), plain_thread_modes(), contextlib.ExitStack() as on_failure:
        checkpoint, store, target, group = open_checkpoint(settings), Store(), find_target(), None
        if ranks > 1:
            from fusee.runtime.rank_group import RankGroup

            group = on_failure.enter_context(contextlib.closing(RankGroup(settings, target is not None)))
        job = make_job(checkpoint, settings, target, peers=not group or group.are_peers)
        if settings.artifact is None:
            tokenizer_entry = fetch_tokenizer(store, checkpoint, settings)
            program = decode(files := fetch_program(store, job, settings).files)
        else:
            program, packed = open_artifact(Path(settings.artifact).expanduser(), program_key(job), settings)
            tokenizer_entry, files = fetch_tokenizer(store, checkpoint, settings, packed), packed.files
        kind = checkpoint.tokenizer_kind
        folder = checkpoint.folder if kind == PLAIN else checkpoint.tokenizer_folder
        media = program.media and MediaOrigin(program.media, str(folder), kind)
        if announce:
            announce({name: tokenizer_entry.files[name] for name in tokenizing.FILES}, media)
        tokenizer = tokenizing.from_files(tokenizer_entry.files)
        if group:
            group.load(files, checkpoint)
        runner = group or make_runner(program, checkpoint, settings, program.media and FamilyEncoder(program.media))
        on_failure.pop_all()
    own_end = tokenizer.special_token_id("eos_token")
    end_tokens = checkpoint.end_tokens | (set() if own_end is None else {own_end})
    engine = Engine(runner, settings, end_tokens, min(tokenizer.id_limit, program.logits.width), gentle_rows)
    reader = PromptReader(tokenizer, program.logits.width, runner.capacity.max_model_len)
    return Started(engine, reader, checkpoint, program, media, group.check if group else lambda: None)


def follow_unless_first(settings: Settings) -> None:
    """Under torchrun, every process but the first becomes a rank here, and never returns."""
    if (place := torchrun.place_among(settings.tensor_parallel_size or 1)) and place.rank:
        from fusee.runtime.rank_worker import follow

        follow(settings, place.rank, FamilyEncoder)


def fetch_program(store: Store, job: Job, settings: Settings, tune: bool = False, progress: bool = False) -> Entry:
    def make() -> dict[str, bytes]:
        from fusee.compiler.pipeline import compile_program
        from fusee.compiler.report import report

        compilation = compile_program(job, tune=tune, progress=progress)
        return encode(compilation.program) | {REPORT: report(compilation).encode()}

    return store.fetch(PROGRAM, program_key(job), settings.model, make, afresh=tune)


def fetch_tokenizer(store: Store, checkpoint: Checkpoint, settings: Settings, packed: Entry | None = None) -> Entry:
    """`packed` is an artifact's tokenizer. It serves unless this checkpoint's tokenizer files are other ones."""
    source = checkpoint.tokenizer_folder, checkpoint.tokenizer_kind, bool(settings.trust_remote_code)
    key = tokenizer_key(*source)
    if packed and not any(name.startswith(("file ", "kind")) for name in differences(packed.key, key)):
        return packed

    def make() -> dict[str, bytes]:
        return tokenizing.to_files(tokenizing.load_tokenizer(*source))

    return store.fetch(TOKENIZER, key, settings.model, make)
