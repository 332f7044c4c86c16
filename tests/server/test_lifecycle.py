import json
import signal
import ssl
import urllib.request

import pytest
import trustme

from fusee.cli import main
from tests.support.processes import are_gone
from tests.support.serving import ON_CPU, serving, wait_for

LONG = dict(prompt="a", max_tokens=1000, ignore_eos=True, n=8)


def rest_of(connection):
    with connection:
        return b"".join(iter(lambda: connection.recv(2**16), b""))


def test_sigterm_to_every_process_drains_and_exits_and_the_port_can_be_used_again(tiny):
    with serving(*tiny, **ON_CPU) as server:
        stream = server.open(LONG | dict(n=1, stream=True, stream_options={"include_usage": True}))
        stream.recv(1)
        for each in (server.process, *server.children):
            each.send_signal(signal.SIGTERM)
        wait_for(lambda: "Finishing 1 open" in server.log)
        with pytest.raises(ConnectionError):
            server.call("/health")
        assert b'"completion_tokens":1000' in rest_of(stream)
        assert server.process.wait(60) == 0 and are_gone(server.children)
    with serving(*tiny, port=server.port, **ON_CPU) as again:
        assert again.call("/health")[0] == 200


@pytest.mark.parametrize(("number", "message"), [(signal.SIGKILL, "has died"), (signal.SIGSTOP, "--step-timeout")])
def test_an_engine_that_dies_or_hangs_fails_every_request_and_the_process(tiny, number, message):
    with serving(*tiny, "--step-timeout=4", **ON_CPU) as server:
        stream, whole = server.open(LONG | dict(stream=True)), server.open(LONG)
        stream.recv(1)
        wait_for(lambda: server.metric("num_requests_running") == 16)
        server.engine.send_signal(number)
        assert message.encode() in rest_of(stream) and rest_of(whole).startswith(b"HTTP/1.1 500")
        assert server.process.wait(60) == 1 and are_gone(server.children) and message in server.log
        with pytest.raises(ConnectionError):
            server.call("/health")


def test_a_rank_that_dies_while_the_server_is_idle_ends_it(tiny):
    with serving(*tiny, "-tp", 2, **ON_CPU) as server:
        assert server.call("/v1/completions", LONG | dict(max_tokens=2))[0] == 200
        ranks = server.engine.children()
        ranks[1].kill()
        assert server.process.wait(60) == 1 and "Rank" in server.log and "Traceback" not in server.log
        wait_for(lambda: are_gone(ranks))


@pytest.mark.parametrize("busy", [False, True])
def test_a_reader_that_dies_fails_every_request_and_the_process(tiny, busy):
    with serving(*tiny, **ON_CPU) as server:
        readers = [child for child in server.children if child != server.engine]
        for reader in readers:
            reader.suspend()
        waiting = [server.open({"prompt": "a" * 20000}, "/tokenize"), server.open(LONG)] if busy else []
        wait_for(lambda: server.metric("num_requests_running") == 8 * busy)
        readers[0].kill()
        assert server.process.wait(60) == 1 and are_gone(server.children)
        assert all(rest_of(each).startswith(b"HTTP/1.1 500") for each in waiting)
        assert "reads requests has died" in server.log and "Traceback" not in server.log


def test_https_from_an_artifact_and_no_child_outlives_a_killed_server(tiny, tmp_path):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    engine = [str(each) for each in tiny if "served" not in str(each)]
    assert main(["compile", *engine, "--target=cpu", "-o", str(tmp_path / "artifact")]) == 0
    files = (
        f"--ssl-certfile={tmp_path}/cert.pem",
        f"--ssl-keyfile={tmp_path}/key.pem",
        f"--artifact={tmp_path}/artifact",
    )
    with serving(*tiny, *files, FUSEE_CACHE_DIR=str(tmp_path / "empty"), **ON_CPU) as server:
        body = json.dumps(LONG | dict(max_tokens=3)).encode()
        direct = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trusting)
        )
        assert json.load(direct.open(f"{server.url}/v1/completions", body))["usage"]["completion_tokens"] == 24
        assert server.url.startswith("https:") and "Compiling" not in server.log
        server.process.kill()
        wait_for(lambda: are_gone(server.children))


def test_routes_answer_alike_with_and_without_the_root_path(tiny):
    root, body = "/user/a@b.example/llm", {"prompt": "hi", "max_tokens": 3, "temperature": 0}
    with serving(*tiny, f"--root-path={root}", "--api-key=k", key="k", **ON_CPU) as server:
        expected = server.call("/v1/completions", body)[1]["choices"]
        for prefix in ("", root):
            assert server.call(f"{prefix}/v1/completions", body)[1]["choices"] == expected
            assert server.call(f"{prefix}/v1/models/tiny")[1]["id"] == "tiny"
            assert "embeddings" in server.call(f"{prefix}/v1/embeddings", body)[1]["error"]["message"]
            routes = "/health", "/metrics", "/version", "/v1/models", "/v1/completions"
            assert [server.call(prefix + each, Authorization="")[0] for each in routes] == [200, 200, 401, 401, 401]
        assert server.call("/user/version")[0] == 404


def test_a_start_that_fails_gives_one_line(tmp_path):
    with serving(tmp_path, wait=False) as server:
        assert server.process.wait(120) == 1
        assert server.log == f"fusee: Cannot read {tmp_path}/config.json: No such file or directory.\n"
