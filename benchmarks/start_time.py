"""Time `fusee generate` from its start to its first text: once with an empty cache, then warm.

    python benchmarks/start_time.py MODEL [--repeats 3]

Run it with the checkpoint in the page cache and Python's bytecode compiled.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time


def seconds_to_first_text(model: str, cache: str) -> float:
    line = [sys.executable, "-m", "fusee", "generate", model, "Hello", "--max-tokens", "8", "--ignore-eos"]
    start = time.perf_counter()
    with subprocess.Popen(line, env=os.environ | {"FUSEE_CACHE_DIR": cache}, stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        raise SystemExit(process.returncode)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cache", help="an empty folder to use and keep (default: a temporary one)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        cache = options.cache or temporary
        cold, *warm = (seconds_to_first_text(options.model, cache) for _ in range(1 + options.repeats))
    print(f"{options.model}: cold {cold:.1f} s, warm {statistics.median(warm):.2f} s")


if __name__ == "__main__":
    main()
