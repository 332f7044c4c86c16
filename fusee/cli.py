"""The `fusee` command. Each subcommand imports what it needs, since imports are most of a warm start."""

import argparse
import dataclasses
import gc
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fusee.collector import resume_collector
from fusee.config import DTYPES, Settings
from fusee.errors import FuseeError, RequestError, SettingsError
from fusee.flag_types import count, json_object, length, limits, name_or_none, numbers
from fusee.sampling_params import SamplingParams
from fusee.server.children import STOP_SIGNALS
from fusee.server.flags import add_server_flags, server_options, with_config
from fusee.waking import wake_gpu


def main(arguments: Sequence[str] | None = None) -> int:
    # Python's own handler raises an exception, which a library that is being imported may swallow or wrap.
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    signal.signal(signal.SIGINT, _interrupted)
    try:
        options = _parse(sys.argv[1:] if arguments is None else arguments)
        options.run(options)
    except FuseeError as error:
        print(f"fusee: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as in `fusee generate ... | head`
        os._exit(128 + signal.SIGPIPE)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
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
    wake_gpu(options.tensor_parallel_size)
    gc.disable()
    from fusee.llm import LLM

    with LLM(**_given(options)) as llm:
        resume_collector()
        as_chat = llm.has_chat_template and not options.raw
        parts = [*({"image": each} for each in options.image), *({"audio": each} for each in options.audio)]
        plain = {"prompt": options.prompt, "multi_modal_data": {"image": options.image, "audio": options.audio}}
        prompt = [{"role": "user", "content": [*parts, options.prompt]}] if as_chat else plain
        for text in llm.stream(prompt, parameters):
            sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "replace"))
            sys.stdout.buffer.flush()
        print(flush=True)


def _serve(options: argparse.Namespace) -> None:
    from fusee.server.launch import serve

    own = server_options(options, options.unknown)
    serve(Settings(**_given(options)), own)


def _compile(options: argparse.Namespace) -> None:
    from fusee.workflows import compile_model

    print(compile_model(Settings(**_given(options)), options.output, options.target, options.tune), end="")


def _check(options: argparse.Namespace) -> None:
    from fusee.check import check_model

    print(check_model(_given(options), options.length))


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
    _unwind_when_stopped()
    bench_engine(options.engine, arguments.pop("model"), options.only, arguments)


def _bench_serve(options: argparse.Namespace) -> None:
    from fusee.bench.serve import ServeBench

    bench = ServeBench(options.engine, options.model, options.users, options.arrivals, options.long_prompt)
    if options.base_url and options.unknown:
        raise SettingsError(f"A server that is already running cannot be given {' '.join(options.unknown)}.")
    if options.base_url:
        bench.running(options.base_url)
    else:
        _unwind_when_stopped()
        bench.started(options.unknown)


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


def _unwind_when_stopped() -> None:
    """For a benchmark, which must stop its server and remove its checkpoint of many gigabytes."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: sys.exit(128 + received))


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    """As in vLLM, a flag may be spelled with underscores."""
    parts = (word.partition("=") if word.startswith("--") else ("", "", word) for word in arguments)
    words = [flag.replace("_", "-") + sign + value for flag, sign, value in parts]
    if words[:1] == ["serve"]:
        words[1:] = with_config(words[1:])
    elif words[:2] != ["bench", "serve"]:
        return _parser().parse_args(words)
    options, unknown = _parser().parse_known_args(words)
    options.unknown = unknown
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("fusee", description="Compile Hugging Face language models, and run them.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    model, shape = "a hub name or a checkpoint's folder", "a hub name, a folder, or a named shape such as llama-3.2-1b"
    target = "cpu, sm_80, sm_86, sm_89 or sm_90; needs no GPU (default: this machine's)"

    add = _command(commands, "serve", _serve, "serve a model over OpenAI's HTTP interface", serves=True)
    add_server_flags(add)
    add("--generation-config", metavar="SOURCE", help="of sampling defaults: auto (the model's), vllm, or a folder")
    add("--override-generation-config", type=json_object, metavar="JSON", help="change some of those defaults")
    add(
        "--allowed-media-domains",
        nargs="+",
        metavar="HOST",
        help="fetch media from these alone (default: public hosts)",
    )
    add("--allowed-local-media-path", metavar="DIR", help="let requests name files in here by file: URLs")
    add("--max-logprobs", type=int, help="the most that a request may ask for; -1 for no limit (default: 20)")
    add("--logprobs-mode", help="raw_logprobs (the default) or raw_logits")

    add = _command(commands, "generate", _generate, "stream a model's answer to a prompt", serves=True)
    add("model", help=model)
    add("prompt", help="sent as a chat message if the model has a chat template")
    add("--image", type=Path, action="append", default=[], metavar="FILE", help="to go with it; may be repeated")
    add("--audio", type=Path, action="append", default=[], metavar="FILE", help="likewise")
    add("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    add("--max-tokens", type=int, default=256, help="the most tokens to generate (default: 256)")
    add("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    add("--top-k", type=int, help="sample among this many likeliest tokens")
    add("--top-p", type=float, help="sample among the likeliest tokens that make up this share")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--ignore-eos", action="store_true", help="go on past the end token")

    add = _command(commands, "compile", _compile, "compile a model ahead of time", serves=True)
    add("model", help=model)
    add("-o", "--output", type=Path, metavar="DIR", help="also write a movable artifact here")
    add("--target", help=target)
    add("--tune", action="store_true", help="measure candidate tiles on this GPU, and keep the winners")

    add = _command(commands, "check", _check, "compare a model's results with those of transformers", serves=True)
    add("model", help=model)
    add("--length", type=count, help="tokens in the longest prompt (default: 600 past any window)")

    add = _command(commands, "dump", _dump, "write every graph, plan and kernel of a model")
    add("model", help=model)
    add("-o", "--output", type=Path, metavar="DIR", required=True)
    add("--target", help=target)

    cache = commands.add_parser("cache", help="list, verify or clear the artifact cache")
    cache.set_defaults(run=_cache)
    cache.add_argument("action", choices=("list", "verify", "clear"))

    benches = commands.add_parser("bench", help="time the kernels, the engine or the server").add_subparsers(
        required=True
    )
    add = _command(benches, "kernels", _bench_kernels, "time each kernel beside its peers")
    add("model", nargs="?", default="llama-3.2-1b", help=f"{shape} (the default)")
    add("--batches", type=count, nargs="*", default=[1, 16, 64, 256], help="decode batch sizes")
    add("--prefills", type=count, nargs="*", default=[2048], help="prompt lengths")
    add("--context", type=count, default=1024, help="tokens that each decoding request attends to")
    add("--inductor", action=argparse.BooleanOptionalAction, default=True, help="time Inductor too, which is slow")
    add("--json", type=Path, metavar="FILE", help="also write the figures here")
    add("--plot", type=Path, metavar="FILE", help="also draw them, as PNG, SVG or PDF; needs fusee[plot]")

    add = _command(benches, "engine", _bench_engine, "time fixed workloads through LLM", serves=True)
    add("model", help=shape)
    add("--engine", choices=("fusee", "vllm"), default="fusee")
    add("--only", type=lambda text: text.split(","), metavar="A,B", help="workloads to run (default: the main ones)")

    about = "time fixed workloads over HTTP; flags that are not listed here go to the server"
    served = benches.add_parser("serve", help=about, description=about, allow_abbrev=False)
    served.set_defaults(run=_bench_serve)
    add = served.add_argument
    add("model", help=f"{shape}; with --base-url, the served name")
    add("--engine", choices=("fusee", "vllm"), default="fusee")
    add("--base-url", metavar="URL", help="of a server that is already running (default: start one)")
    add("--users", type=count, nargs="*", default=[1, 64, 256], help="numbers of clients at once")
    add("--arrivals", action=argparse.BooleanOptionalAction, default=True, help="also time open-loop traffic")
    add("--long-prompt", type=count, metavar="TOKENS", help="also time such a prompt beside eight streams")

    add = _command(commands, "profile", _profile, "show where a step's time goes")
    add("model", help=shape)
    add("--batch", type=count, default=1, help="requests in the decode step (default: 1)")
    add("--context", type=count, default=256, help="tokens that each attends to (default: 256)")
    add("--prefill", type=count, metavar="TOKENS", help="profile one prompt of this length instead")
    return parser


def _command(commands: Any, name: str, run: Callable[..., None], summary: str, serves: bool = False) -> Any:
    """A subcommand with the engine's flags. Returns its `add_argument`."""
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=name != "serve")
    parser.set_defaults(run=run)
    add = parser.add_argument_group("engine").add_argument
    add("--dtype", choices=DTYPES, help="of the weights and the KV cache (default: the checkpoint's)")
    add("--max-model-len", type=length, help="the most tokens in a request, prompt and output together")
    add("--max-num-seqs", type=int, help="the most requests in a step")
    add("--max-num-batched-tokens", type=count, help="the most tokens in a step")
    add("--tensor-parallel-size", "-tp", type=count, metavar="N", help="split the model among N GPUs (default: 1)")
    add("--disable-custom-all-reduce", action=argparse.BooleanOptionalAction, help="use NCCL for every collective")
    add("--quantization", "-q", type=name_or_none, help="must match the checkpoint's, which is found without this")
    add("--hf-overrides", type=json_object, metavar="JSON", help="change fields of config.json")
    add("--disable-pass", action="append", metavar="NAME", help="turn an optional pass off; may be repeated")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--tokenizer", help="a hub name or a folder to take the tokenizer from (default: the model)")
    add("--tokenizer-revision", help="its branch, tag or commit")
    add("--tokenizer-mode", help="auto, hf, or mistral for tekken.json through mistral-common")
    add("--config-format", help="auto, hf, or mistral for Mistral's own layout")
    add("--load-format", help="auto, safetensors, or mistral likewise")
    add("--limit-mm-per-prompt", type=limits, metavar="JSON", help="the most items, such as '{\"image\": 4}'")
    add("--language-model-only", action=argparse.BooleanOptionalAction, help="leave the encoder out, and take no media")
    add("--download-dir", help="where to keep models from the hub")
    add("--trust-remote-code", action=argparse.BooleanOptionalAction, help="allow the checkpoint's Python files to run")
    if serves:
        add("--artifact", metavar="DIR", help="start from the output of `fusee compile`, and never compile")
        add("--gpu-memory-utilization", type=float, help="the largest share of the GPU's memory to use (default: 0.9)")
        add("--kv-cache-memory-bytes", type=count, help="the KV cache's size (default: from the free memory)")
        add("--enable-prefix-caching", action=argparse.BooleanOptionalAction, help="reuse the KV of earlier prompts")
        add("--device-ids", type=numbers, metavar="A,B", help="each rank's GPU, among those visible (default: 0,1,...)")
        add("--enforce-eager", action=argparse.BooleanOptionalAction, help="use no CUDA graphs")
        add("--mm-processor-kwargs", type=json_object, metavar="JSON", help="options for the model's processor")
        add("--seed", type=int, help="make sampling repeatable")
    return parser.add_argument
