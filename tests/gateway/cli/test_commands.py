"""`weir check`, `weir explain` and the flags of `weir serve`."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from gateway.cli import build_app
from tests.harness import chat

CONFIG = """\
models: {llama: {aliases: [assistant]}}
pools:
  chat: {backends: a:1, models: llama}
  canary: {backends: b:1, models: llama}
routes:
  - {name: long, match: {min_prompt_tokens: 4k}, pool: chat}
  - {name: short, split: {chat: 9, canary: 1}, queue_timeout: 10s}
tenants:
  - {name: search, keys: sk-search}
  - {name: intern, keys: "${WEIR_TEST_UNSET:-sk-intern}", routes: short}
"""


def weir(*arguments, stdin=None):
    words = [str(argument) for argument in arguments]
    return CliRunner().invoke(build_app(words), words, input=stdin, catch_exceptions=False)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "weir.yaml").write_text(CONFIG)
    return tmp_path / "weir.yaml"


def test_the_version_is_printed_without_importing_any_command():
    script = (
        "import atexit, sys; from gateway.cli import main; sys.argv[1:] = ['--version']; "
        "atexit.register(lambda: print([n for n in sys.modules if '.commands.' in n])); main()"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.startswith("weir 0.")
    assert output.endswith("[]\n")


def test_ctrl_c_while_a_command_is_being_imported_prints_no_traceback():
    script = (
        "import importlib, signal, sys; from gateway.cli import main; sys.argv[1:] = ['schema']; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); "
        "importlib.import_module = lambda name: signal.raise_signal(signal.SIGINT); main()"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (130, "")


@pytest.mark.parametrize("command", [[], ["check"]])
def test_help_shows_no_value_beside_a_switch(command):
    text = weir(*command, "--help").stdout
    assert "Show this message" in text
    assert "bool" not in text


def test_check_takes_its_file_as_serve_does_but_only_one(path):
    assert weir("check", "--config", path).stdout == weir("check", path).stdout != ""
    for files in ([], [path, "--config", path]):
        assert "Name one configuration file" in weir("check", *files).stderr


def test_check_passes_a_file_with_warnings_unless_it_is_strict(path):
    path.write_text(CONFIG + "admin_listen: 0.0.0.0:9000\n")
    result = weir("check", path)
    assert result.exit_code == 0
    assert result.stdout == f"{path}: OK (2 pools, 2 backends, 2 routes, 2 tenants)\n"
    assert f"warning: {path}:" in result.stderr and "admin_token" in result.stderr
    assert weir("check", path, "--strict").exit_code == 1


def test_check_needs_the_secrets_unless_it_is_told_that_they_are_elsewhere(path):
    path.write_text(CONFIG.replace(":-sk-intern", ""))
    result = weir("check", path)
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith(f"{path}:10: tenants[1].keys: the environment variable")
    assert weir("check", path, "--no-secrets").exit_code == 0


def test_explain_sizes_a_body_and_follows_its_key_alias_and_headers(path):
    headers = ["-H", "Authorization: Bearer sk-search", "-H", "x-llm-d-inference-ttl: 2s"]
    body = json.dumps(chat(model="assistant")).encode("utf-16")
    facts = json.loads(
        weir("explain", path, "--request", "-", "--json", *headers, stdin=body).stdout
    )
    assert (facts["tenant"], facts["served_model"], facts["route"]) == ("search", "llama", "short")
    assert (facts["pools"], facts["queue_timeout_s"]) == ({"chat": 0.9, "canary": 0.1}, 2)
    assert 0 < facts["prompt_tokens"] < 100


def test_explain_takes_the_first_tenant_if_none_is_named_and_says_so(path):
    result = weir("explain", path, "--prompt-tokens", "8k", "--json")
    assert json.loads(result.stdout)["tenant"] == "search"
    assert "no key gets a 401" in result.stderr


def test_explain_counts_tools_as_prompt(path):
    body = json.dumps(chat(model="llama", tools=[{"description": "Look it up. " * 9000}]))
    result = weir("explain", "-c", path, "--request", "-", "--tenant", "search", stdin=body)
    assert "Route    long" in result.stdout


def test_explain_says_why_a_route_is_skipped_or_a_request_refused(path):
    flags = ["explain", path, "--prompt-tokens", "8k", "--tenant", "intern"]
    assert "long: the tenant may not use it" in weir(*flags).stdout
    assert "Refused  unknown_model" in weir(*flags, "--model", "qwen").stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--prompt-tokens N or --request FILE"),
        (["--prompt-tokens", "1", "-H", "x-api-key: wrong"], "Try --tenant"),
        (["--prompt-tokens", "1", "--tenant", "serch"], "did you mean 'search'"),
        (["--prompt-tokens", "1", "--path", "/v1/embedding"], "did you mean '/v1/embeddings'"),
        (["--request", "-"], "not valid JSON"),
    ],
)
def test_explain_names_what_it_lacks(path, flags, message):
    result = weir("explain", path, *flags, stdin="{")
    assert result.exit_code == 1
    assert message in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Give --backend URL or --config FILE"),
        (["--config", "absent.yaml"], "absent.yaml: cannot read the file"),
        (["--config", "absent.yaml", "--ttft", "1s"], "--ttft cannot be used with --config"),
        (["--backend", "a:1", "--long-ttft", "5s"], "no effect without --long-backend"),
        (["--backend", "a:1", "--redis", ""], "--redis: is empty"),
        (["--backend", "a:1", "--backend", ""], "--backend: is empty"),
        (["--backend", "a:1", "--listen", "nowhere"], "--listen: must be an address"),
    ],
)
def test_serve_does_not_start_on_flags_that_make_no_sense(flags, message):
    result = weir("serve", *flags)
    assert result.exit_code == 1
    assert message in result.stderr
