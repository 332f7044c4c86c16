"""The `fusee` command. Each subcommand imports what it needs, since imports are most of a warm start."""

import argparse
import atexit
import contextlib
import ctypes
import dataclasses
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fusee.config import DTYPES, Settings
from fusee.errors import FuseeError, RequestError
from fusee.sampling_params import SamplingParams


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    # Python's own handler raises an exception, which a library that is being imported may swallow or wrap.
    handler = signal.signal(signal.SIGINT, _interrupted)
    try:
        options.run(options)
    except FuseeError as error:
        print(f"fusee: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as in `fusee generate ... | head`
        os._exit(128 + signal.SIGPIPE)
    finally:
        signal.signal(signal.SIGINT, handler)
    return 0


def _generate(options: argparse.Namespace) -> None:
    if not options.prompt:
        raise RequestError("The prompt is empty.")
    parameters = SamplingParams(
        temperature=options.temperature,
        top_k=options.top_k,
        top_p=options.top_p,
        stop=options.stop,
        max_tokens=options.max_tokens,
        ignore_eos=options.ignore_eos,
    )
    threading.Thread(target=_wake_gpu).start()
    gc.disable()
    from fusee.llm import LLM

    with LLM(**_given(options)) as llm:
        gc.freeze()  # or the next collection would walk all that the start made
        atexit.register(gc.unfreeze)  # Triton reports objects that outlive the interpreter as leaks
        gc.enable()
        as_chat = llm.has_chat_template and not options.raw
        prompt = [{"role": "user", "content": options.prompt}] if as_chat else options.prompt
        for text in llm.stream(prompt, parameters):
            sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "replace"))
            sys.stdout.buffer.flush()
        print(flush=True)


def _wake_gpu() -> None:
    """Create the first GPU's context while torch is imported. Any failure is met again, and reported, later."""
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        if driver.cuInit(0) == 0:
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)


def _compile(options: argparse.Namespace) -> None:
    from fusee.workflows import compile_model

    print(compile_model(Settings(**_given(options)), options.output, options.target, options.tune), end="")


def _dump(options: argparse.Namespace) -> None:
    from fusee.workflows import dump_model

    dump_model(Settings(**_given(options)), options.output, options.target)
    print(f"Open {options.output / 'index.html'}")


def _cache(options: argparse.Namespace) -> None:
    from fusee.cache.store import Store
    from fusee.workflows import list_cache, verify_cache

    if options.action == "clear":
        print(f"Removed {Store().clear()} entries.")
    else:
        print("\n".join(list_cache()) if options.action == "list" else verify_cache())


def _bench_kernels(options: argparse.Namespace) -> None:
    from fusee.bench.kernels import bench_kernels

    shape = options.batches, options.prefills, options.context
    bench_kernels(Settings(**_given(options)), *shape, options.inductor, options.json, options.plot)


def _bench_engine(options: argparse.Namespace) -> None:
    from fusee.bench.engine import bench_engine

    arguments = _given(options)
    bench_engine(options.engine, arguments.pop("model"), options.only, arguments)


def _profile(options: argparse.Namespace) -> None:
    from fusee.bench.profile import profile

    rows = options.batch if options.prefill is None else options.prefill
    print(profile(Settings(**_given(options)), rows, options.context, options.prefill is not None))


def _given(options: argparse.Namespace) -> dict[str, Any]:
    """The engine's settings that the command line names."""
    given = {field.name: getattr(options, field.name, None) for field in dataclasses.fields(Settings)}
    return {name: value for name, value in given.items() if value is not None}


def _interrupted(*_: object) -> None:
    """Cache entries appear whole or not at all, and the system takes back the memory."""
    os.write(2, b"\nfusee: interrupted\n")
    os._exit(128 + signal.SIGINT)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("fusee", description="Compile Hugging Face language models, and run them.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    model, shape = "a hub name or a checkpoint's folder", "a hub name, a folder, or a named shape such as llama-3.2-1b"
    target = "cpu, sm_80, sm_86, sm_89 or sm_90; needs no GPU (default: this machine's)"

    add = _command(commands, "generate", _generate, "stream a model's answer to a prompt", serves=True)
    add("model", help=model)
    add("prompt", help="sent as a chat message if the model has a chat template")
    add("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    add("--max-tokens", type=int, default=256, help="the most tokens to generate (default: 256)")
    add("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    add("--top-k", type=int, help="sample among this many likeliest tokens")
    add("--top-p", type=float, help="sample among the likeliest tokens that make up this share")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--ignore-eos", action="store_true", help="go on past the end token")

    add = _command(commands, "compile", _compile, "compile a model ahead of time")
    add("model", help=model)
    add("-o", "--output", type=Path, metavar="DIR", help="also write a movable artifact here")
    add("--target", help=target)
    add("--tune", action="store_true", help="measure candidate tiles on this GPU, and keep the winners")

    add = _command(commands, "dump", _dump, "write every graph, plan and kernel of a model")
    add("model", help=model)
    add("-o", "--output", type=Path, metavar="DIR", required=True)
    add("--target", help=target)

    cache = commands.add_parser("cache", help="list, verify or clear the artifact cache")
    cache.set_defaults(run=_cache)
    cache.add_argument("action", choices=("list", "verify", "clear"))

    benches = commands.add_parser("bench", help="time the kernels or the engine").add_subparsers(required=True)
    add = _command(benches, "kernels", _bench_kernels, "time each kernel beside its peers")
    add("model", nargs="?", default="llama-3.2-1b", help=f"{shape} (the default)")
    add("--batches", type=_count, nargs="*", default=[1, 16, 64, 256], help="decode batch sizes")
    add("--prefills", type=_count, nargs="*", default=[2048], help="prompt lengths")
    add("--context", type=_count, default=1024, help="tokens that each decoding request attends to")
    add("--inductor", action=argparse.BooleanOptionalAction, default=True, help="time Inductor too, which is slow")
    add("--json", type=Path, metavar="FILE", help="also write the figures here")
    add("--plot", type=Path, metavar="FILE", help="also draw them, as PNG, SVG or PDF; needs fusee[plot]")

    add = _command(benches, "engine", _bench_engine, "time fixed workloads through LLM", serves=True)
    add("model", help=shape)
    add("--engine", choices=("fusee", "vllm"), default="fusee")
    add("--only", type=lambda text: text.split(","), metavar="A,B", help="the workloads to run (default: all)")

    add = _command(commands, "profile", _profile, "show where a step's time goes")
    add("model", help=shape)
    add("--batch", type=_count, default=1, help="requests in the decode step (default: 1)")
    add("--context", type=_count, default=256, help="tokens that each attends to (default: 256)")
    add("--prefill", type=_count, metavar="TOKENS", help="profile one prompt of this length instead")
    return parser


def _command(commands: Any, name: str, run: Callable[..., None], summary: str, serves: bool = False) -> Any:
    """A subcommand with the engine's flags. Returns its `add_argument`."""
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run=run)
    add = parser.add_argument_group("engine").add_argument
    add("--dtype", choices=DTYPES, help="of the weights and the KV cache (default: the checkpoint's)")
    add("--max-model-len", type=int, help="the most tokens in a request, prompt and output together")
    add("--max-num-seqs", type=int, help="the most requests in a step")
    add("--max-num-batched-tokens", type=int, help="the most tokens in a step")
    add("--disable-pass", action="append", metavar="NAME", help="turn an optional pass off; may be repeated")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--download-dir", help="where to keep models from the hub")
    add("--trust-remote-code", action="store_true", default=None, help="allow the checkpoint's Python files to run")
    if serves:
        add("--artifact", metavar="DIR", help="start from the output of `fusee compile`, and never compile")
        add("--gpu-memory-utilization", type=float, help="the largest share of the GPU's memory to use (default: 0.9)")
        add("--kv-cache-memory-bytes", type=int, help="the KV cache's size (default: from the free memory)")
        add("--enable-prefix-caching", action=argparse.BooleanOptionalAction, help="reuse the KV of earlier prompts")
        add("--enforce-eager", action="store_true", default=None, help="use no CUDA graphs")
        add("--seed", type=int, help="make sampling repeatable")
    return parser.add_argument
