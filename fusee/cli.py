"""The `fusee` command."""

import argparse
import dataclasses
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from fusee.config import DTYPES, Settings
from fusee.errors import FuseeError, RequestError
from fusee.sampling_params import SamplingParams


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    logging.basicConfig(format="fusee: %(message)s")
    # Python's own handler raises an exception, which a library that is being imported may swallow or wrap.
    signal.signal(signal.SIGINT, _interrupted)
    try:
        options.run(options)
    except FuseeError as error:
        print(f"fusee: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as in `fusee generate ... | head`
        os._exit(128 + signal.SIGPIPE)
    return 0


def _generate(options: argparse.Namespace) -> None:
    if not options.prompt:
        raise RequestError("The prompt is empty.")
    parameters = SamplingParams(
        temperature=options.temperature, max_tokens=options.max_tokens, ignore_eos=options.ignore_eos
    )
    from fusee.llm import LLM

    with LLM(**_settings(options)) as llm:
        as_chat = llm.has_chat_template and not options.raw
        for text in llm.stream(
            [{"role": "user", "content": options.prompt}] if as_chat else options.prompt, parameters
        ):
            sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "replace"))
            sys.stdout.buffer.flush()
        print(flush=True)


def _settings(options: argparse.Namespace) -> dict[str, Any]:
    given = {field.name: getattr(options, field.name, None) for field in dataclasses.fields(Settings)}
    return {name: value for name, value in given.items() if value is not None}


def _interrupted(*_: object) -> None:
    """Nothing is half written at any point, and the system takes back the memory."""
    os.write(sys.stderr.fileno(), b"\nfusee: interrupted\n")
    os._exit(128 + signal.SIGINT)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("fusee", description="Compile Hugging Face language models, and run them.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = "stream a model's answer to a prompt"
    generate = commands.add_parser("generate", help=summary, description=summary)
    generate.set_defaults(run=_generate)
    _add_engine_arguments(generate)
    generate.add_argument("prompt", help="sent as a chat message if the model has a chat template")
    generate.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    generate.add_argument("--max-tokens", type=int, default=256, help="the most tokens to generate (default: 256)")
    generate.add_argument("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    generate.add_argument("--ignore-eos", action="store_true", help="go on past the end token")
    return parser


def _add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name or a checkpoint's folder")
    add = parser.add_argument_group("engine").add_argument
    add("--dtype", choices=DTYPES, help="of the weights and the KV cache (default: the checkpoint's)")
    add("--max-model-len", type=int, help="the most tokens in a request, prompt and output together")
    add("--max-num-seqs", type=int, help="the most requests in a step")
    add("--max-num-batched-tokens", type=int, help="the most tokens in a step")
    add("--gpu-memory-utilization", type=float, help="the largest share of the GPU's memory to use (default: 0.9)")
    add("--kv-cache-memory-bytes", type=int, help="the KV cache's size (default: from the free memory)")
    add("--enable-prefix-caching", action=argparse.BooleanOptionalAction, help="reuse the KV of earlier prompts")
    add("--enforce-eager", action="store_true", help="use no CUDA graphs")
    add("--seed", type=int, help="make sampling repeatable")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--download-dir", help="where to keep models from the hub")
    add("--trust-remote-code", action="store_true", help="allow Python files in the checkpoint to run")
