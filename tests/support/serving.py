"""A real server process on a free loopback port."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

REAL_MODEL = os.environ.get("FUSEE_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}  # for tests that must act while a request runs


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, process, log, key):
        self.process, self._log, self.key = process, log, key

    @property
    def log(self):
        return self._log.read_text()

    def wait_until_ready(self):
        wait_for(lambda: "Serving" in self.log or self.process.poll() is not None, 300)
        assert self.process.poll() is None, self.log
        self.url = re.search(r"Serving .* at (\S+)", self.log)[1]
        self.port = int(self.url.rpartition(":")[2])
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0, timeout=120)
        self.children = sorted(psutil.Process(self.process.pid).children(), key=lambda child: child.pid)
        (self.engine,) = [child for child in self.children if child.nice() == psutil.Process().nice()]

    def call(self, path, body=None, method=None, **headers):
        """The status and the body, parsed if it is JSON."""
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            sent = {
                "Authorization": f"Bearer {self.key}",
                **{name.replace("_", "-"): each for name, each in headers.items()},
            }
            connection.request(method or ("GET" if body is None else "POST"), path, data, sent)
            response = connection.getresponse()
            self.last_headers, content = response.headers, response.read()
        return response.status, json.loads(content) if response.headers.get_content_subtype() == "json" else content

    def open(self, body, path="/v1/completions"):
        """A socket on which the request has been sent."""
        connection, data = socket.socket(), json.dumps(body).encode()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(120)
        connection.connect(("127.0.0.1", self.port))
        head = f"POST {path} HTTP/1.1", "Host: x", f"Authorization: Bearer {self.key}", f"Content-Length: {len(data)}"
        connection.sendall("\r\n".join(head).encode() + b"\r\n\r\n" + data)
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics")[1].decode())
        samples = [each for family in families for each in family.samples if each.name == f"vllm:{name}"]
        (value,) = [each.value for each in samples if labels.items() <= each.labels.items()]
        return value

    def is_idle(self):
        return not any(map(self.metric, ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")))


@contextlib.contextmanager
def serving(*arguments, key="none", wait=True, port=0, **variables):
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as file:
        line = [sys.executable, "-m", "fusee", "serve", *map(str, arguments), f"--port={port}"]
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        threads = {"OMP_NUM_THREADS": "1"} if "PYTEST_XDIST_WORKER" in os.environ else {}
        process = subprocess.Popen(line, stdout=file, stderr=file, env=environment | threads | variables)
        server = Server(process, log, key)
        try:
            if wait:
                server.wait_until_ready()
            yield server
            assert "Traceback" not in server.log or process.poll(), server.log
        finally:
            process.kill()
            process.wait()
