import socket

import pytest

from fusee.cli import main
from fusee.errors import SettingsError
from fusee.server.launch import _bind
from fusee.server.options import ServerOptions


@pytest.fixture
def parsed(monkeypatch):
    def parse(*words):
        monkeypatch.setattr("fusee.server.launch.serve", lambda *given: calls.append(given))
        assert main(["serve", *map(str, words)]) == 0
        return calls.pop()

    calls = []
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    return parse


def test_a_command_line_written_for_vllm(parsed):
    settings, options = parsed(
        *("--enable-chunked-prefill", "org/a_b", "-tp", 1, "--max_model_len=32k", "--max-num-batched-tokens", "8K"),
        *("--kv-cache-dtype", "auto", "--swap-space", 4, "--disable-log-requests", "--no-enable-prefix-caching"),
        *("--served_model_name", "x_y", "z", "--api-key=a_b", "--uvicorn-log-level=warning", "--quantization", "None"),
    )
    assert (settings.model, settings.max_model_len, settings.max_num_batched_tokens) == ("org/a_b", 32000, 8192)
    assert settings.enable_prefix_caching is False
    assert (options.served_model_name, options.api_key, options.host) == (["x_y", "z"], ["a_b"], "127.0.0.1")


def test_a_json_flag_may_be_given_key_by_key(parsed):
    settings, options = parsed(
        *("--default-chat-template-kwargs.enable_thinking=False", "--default_chat_template_kwargs.a.b", "c.d", "x.y"),
        *("--override-generation-config.top_k", -1, "-cc.cudagraph_mode=FULL", "--compilation-config.mode=3"),
    )
    assert options.default_chat_template_kwargs == {"enable_thinking": False, "a": {"b": "c.d"}}
    assert (settings.model, settings.override_generation_config) == ("x.y", {"top_k": -1})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_yields_to_the_command_line(parsed, tmp_path, encoding):
    lines = ["model: a", "port: 1", "enforce_eager: true", "enable-prefix-caching: false", "seed:"]
    lines += ["override-generation-config: {top_k: 3}", "allowed-origins: ['*']", "served-model-name: [é, c]"]
    (tmp_path / "flags.yaml").write_text("\r\n".join(lines), encoding)
    settings, options = parsed("b", "--config", tmp_path / "flags.yaml", "--port", 2)
    assert (settings.model, settings.enforce_eager, settings.enable_prefix_caching) == ("b", True, False)
    assert settings.override_generation_config == {"top_k": 3}
    assert (options.port, options.allowed_origins, options.served_model_name) == (2, ["*"], ["é", "c"])
    assert parsed(f"--config={tmp_path}/flags.yaml")[0].model == "a"


def test_a_template_saved_on_windows_reads_like_a_clean_one(parsed, tmp_path):
    (tmp_path / "chat.jinja").write_bytes("é\r\n{{ messages }}".encode("utf-8-sig"))
    assert parsed("a", "--chat-template", tmp_path / "chat.jinja")[1].chat_template == "é\n{{ messages }}"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--enable-lora"], "enable_lora=True"),
        (["--lora-modules", "a=b", "c=d"], "lora_modules"),
        (["--quantization", "fp8"], "quantization='fp8'"),
        (["--kv-cache-dtype=fp8"], "kv_cache_dtype='fp8'"),
        (["--speculative-config", '{"model": "b"}'], "speculative_config"),
        (["--runner", "pooling"], "runner='pooling'"),
        (["--enable-sleep-mode"], "--enable-sleep-mode"),
        (["--enable-auto-tool-choice"], "needs --tool-call-parser"),
        (["--api-key", ""], "--api-key is empty"),
        (["--root-path", "https://a.example/llm"], "must be a plain path"),
        (["--root-path", "/{name}"], "must be a plain path"),
        (["--chat-template", "missing.jinja"], "Cannot read --chat-template"),
        (["--chat-template", "{% if %}"], "error in line 1"),
        (["--config", "missing.yaml"], "Cannot read --config"),
        (["--ssl-certfile", "missing.pem"], "Cannot load --ssl-certfile"),
        (["--speculative-config.method", "ngram"], "speculative_config"),
        (["-cc.mode", "--port=1"], "needs a value"),
        (["-cc.mode=1", "-cc.mode.a=1"], "not an object"),
        (["-cc.mode=1", "-cc", "{}"], "not both"),
    ],
    ids=range(19),
)
def test_a_refusal_names_its_cause(words, message, capsys):
    assert main(["serve", "a", *words]) == 1
    assert message in capsys.readouterr().err


def test_a_root_path_may_be_typed_with_or_without_its_slashes(parsed):
    for typed in ("/a/b", "a/b", "/a/b/"):
        assert parsed("a", "--root-path", typed)[1].paths("/health") == ["/health", "/a/b/health"]
    assert parsed("a", "--root-path=/")[1].paths("/health") == ["/health"]


def test_a_port_that_is_taken_is_reported_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "a", "--port", str(taken.getsockname()[1])]) == 1
    assert "already in use" in capsys.readouterr().err


@pytest.mark.parametrize("restarted", [False, True])
def test_a_server_that_is_still_starting_holds_its_port(restarted):
    with socket.create_server(("127.0.0.1", 0)) as earlier:
        options = ServerOptions(["a"], port=earlier.getsockname()[1])
        if restarted:  # the side that closes first lingers
            with socket.create_connection(earlier.getsockname()):
                earlier.accept()[0].close()
    with _bind(options), pytest.raises(SettingsError, match="already in use"):
        _bind(options)
