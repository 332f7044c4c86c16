import ast
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from fusee.cli import main
from fusee.passes.order import PASSES
from tests.support.checkpoints import GROUPED, write_checkpoint
from tests.support.quantized import write_quantized

HOSTILE = "<img src=x onerror=document.title='run'>\"&"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.ids, self.links, self.text = set(), set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.ids |= {value for name, value in attributes if name == "id"}
        self.links |= {value for name, value in attributes if name in ("href", "src")}

    def handle_data(self, data):
        self.text += data


def read_all(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    """Two runs into one folder."""
    root = tmp_path_factory.mktemp("dump")
    model = write_checkpoint(root / HOSTILE, "llama")
    line = [sys.executable, "-m", "fusee", "dump", model, "-o", root / "out", "--target", "sm_90"]
    runs = []
    for seed in ("1", "2"):
        variables = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "PYTHONHASHSEED": seed}
        subprocess.run([*line, "--max-num-batched-tokens", "2"], env=os.environ | variables, check=True)
        runs.append(read_all(root / "out"))
    return root / "out", *runs


def test_two_runs_give_identical_files(dumps):
    assert dumps[1] == dumps[2]


def test_graphs_are_numbered_python_with_shapes(dumps):
    graphs = {name: text for name, text in sorted(dumps[1].items()) if name.startswith("graphs/")}
    idle = "shard", "fuse_all_reduce", "direct_collectives", "pack_weights"  # on one rank, with dense weights
    assert [name[10:-3] for name in graphs] == [
        "traced",
        *(each.__name__ for each in PASSES if each.__name__ not in idle),
    ]
    lengths = [len(ast.parse(text).body[-1].body) for text in graphs.values()]
    assert lengths[0] > 100 and lengths[-1] == 16
    assert "queries: bfloat16[1, tokens, 96] = Linear(" in graphs["graphs/18_fuse_prologues.py"]


def test_each_launch_leads_to_its_source_ptx_and_resources(dumps):
    files, bucket = dumps[1], dumps[1]["buckets/decode_00001.txt"]
    assert bucket.startswith("# Piece 1: one CUDA graph") and re.search(r"\d+ +192  queries: bfloat16", bucket)
    labels = re.findall(r"^(\d+_\w+)\[", bucket, re.MULTILINE)
    assert len(labels) == 12
    for label in labels:
        assert f"def {label[4:]}(" in files[f"kernels/{label}.py"] and ".target sm_90" in files[f"kernels/{label}.ptx"]
        assert re.search(rf"{label}\t\d+\t\d+\t[1-9]\d+\t0\t", files["kernels/resources.tsv"])
    assert "tl.sigmoid(value[0])" in files[f"kernels/{labels[5]}.py"]


def test_the_page_is_self_contained_and_keeps_names_as_text(dumps):
    html = dumps[1]["index.html"]
    page = Page(html)
    assert HOSTILE in page.text and not page.tags & {"img", "script", "link"}
    assert page.links and page.links <= {f"#{name}" for name in page.ids}
    assert "15 fuse_qkv: 2 matches" in page.text
    absorbed = re.findall(r'href="#op-(linear\w*)"', html.partition('id="launch-queries"')[2].partition("<tr")[0])
    assert absorbed == ["linear", "linear_1", "linear_2"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_the_layer_and_runs_nothing(dumps, tmp_path):
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    line = ["chromium", *options, f"--user-data-dir={tmp_path}", (dumps[0] / "index.html").as_uri()]
    shown = subprocess.run(line, capture_output=True, text=True, check=True, timeout=120).stdout
    assert "<title>run" not in shown and "img" not in Page(shown).tags and HOSTILE in Page(shown).text
    assert shown.partition('id="after"')[2].partition("</figure>")[0].count("<rect") == 5


def test_a_dump_of_packed_weights_on_two_ranks(tmp_path):
    folder, _ = write_quantized(write_checkpoint(tmp_path / "source", "qwen2", **GROUPED), tmp_path, "awq")
    assert main(["dump", str(folder), "-o", str(tmp_path / "out"), "--target", "cpu", "-tp", "2"]) == 0
    files = read_all(tmp_path / "out")
    assert sum(name.startswith("graphs/") for name in files) == 1 + len(PASSES)
    assert files["program.py"].count("= AllReduce(") == 5 and "AllReduce" in Page(files["index.html"]).text
