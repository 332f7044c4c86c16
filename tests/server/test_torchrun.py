"""Two torchrun nodes, each in a network namespace of its own, serve one model."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from fusee import LLM, SamplingParams

SMALL = dict(dtype="float32", max_num_seqs=2, max_num_batched_tokens=16)
ASK = """
import sys, time, urllib.request
for _ in range(2400):
    try:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        sys.exit(print(direct.open("http://127.0.0.1:8000/v1/completions", sys.argv[1].encode()).read().decode()))
    except OSError:
        time.sleep(0.1)
"""
# This runs in the first node's namespace, and joins a second one to it by a virtual cable.
NODES = """
set -e
ip link set lo up
unshare --net sleep 600 & other=$!
until [ "$(readlink /proc/$other/ns/net)" != "$(readlink /proc/self/ns/net)" ]; do sleep 0.05; done
there="nsenter --target $other --net"
ip link add cable type veth peer name cable netns $other
ip address add 10.0.0.1/24 dev cable; ip link set cable up
$there sh -c 'ip link set lo up; ip address add 10.0.0.2/24 dev cable; ip link set cable up'
torchrun="$PYTHON -m torch.distributed.run --nnodes 2 --nproc-per-node 1 --master-addr 10.0.0.1"
$torchrun --node-rank 0 -m fusee serve "$FIRST" "$@" >&2 &
$there $torchrun --node-rank 1 -m fusee serve "$SECOND" "$@" >&2 &
$PYTHON -c "$ASK" "$BODY"
"""
# With its own process ids too, so that whatever the script started ends with it.
UNSHARE = "unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"


def has_namespaces():
    check = [*UNSHARE, "ip", "link", "add", "one", "type", "veth", "peer", "name", "two"]
    return (
        all(map(shutil.which, ("unshare", "nsenter", "ip")))
        and not subprocess.run(check, capture_output=True).returncode
    )


def test_two_nodes_answer_as_one_rank_does(tiny_llama, tmp_path, on_cpu):
    if not has_namespaces():
        pytest.skip("needs network namespaces, and the programs unshare, nsenter and ip")
    asked = dict(temperature=0, max_tokens=12, ignore_eos=True)
    variables = dict(PYTHON=sys.executable, ASK=ASK, BODY=json.dumps(asked | dict(prompt="hi", return_token_ids=True)))
    variables |= dict(FIRST=str(tiny_llama), SECOND=str(shutil.copytree(tiny_llama, tmp_path / "copy")))
    variables |= dict(GLOO_SOCKET_IFNAME="cable", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    flags = ["-tp", "2", *(f"--{name}={value}" for name, value in SMALL.items())]
    result = subprocess.run(
        [*UNSHARE, "sh", "-c", NODES, "sh", *flags], env=os.environ | variables, capture_output=True, text=True
    )
    assert result.stdout, result.stderr
    with LLM(tiny_llama, **SMALL) as llm:
        (expected,) = llm.generate("hi", SamplingParams(**asked), use_tqdm=False)
    assert json.loads(result.stdout)["choices"][0]["token_ids"] == expected.outputs[0].token_ids
