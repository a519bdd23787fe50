"""What the configuration reader accepts, and what it makes of it."""

import hashlib
import textwrap

import pytest
import trustme

from admission.policy import Mode, Slo, TokenRange
from gateway.config.flags import settings_from_flags
from gateway.config.load import load_settings, settings_from_text
from gateway.config.problems import ConfigError
from gateway.config.settings import Address, Settings
from gateway.config.writer import policy_to_yaml

POOL = "pools: {p: {backends: [http://a:8000], max_num_seqs: 8, max_num_batched_tokens: 2048}}\n"
FLEET = """\
listen: 127.0.0.1:8080
admin_listen: 127.0.0.1:8081
redis: redis://127.0.0.1:6379/0   # für mehrere

pools:
  chat:
    backends: [http://chat-0:8000, http://chat-1:8000]
    max_num_seqs: 128
    max_num_batched_tokens: 2048
  long:
    backends: [http://long-0:8000]
    max_num_seqs: 32
    max_num_batched_tokens: 4096

routes:
  - name: long-document
    match: {min_prompt_tokens: 4096}
    pool: long
    slo: {ttft: 5s, tpot: 60ms}
    queue_timeout: 20s
    min_share: 0.2
  - name: short-chat
    pool: chat
    borrow: [long]
    slo: {ttft: 400ms, tpot: 40ms}
    queue_timeout: 2s

tenants:
  - {name: search, keys: ["${SEARCH_KEY}"], weight: 3, tokens_per_minute: 2000000}
"""


@pytest.fixture(autouse=True)
def search_key(monkeypatch):
    monkeypatch.setenv("SEARCH_KEY", "sk-search")


def read(text):
    return settings_from_text(textwrap.dedent(text))


def digest(key):
    return hashlib.sha256(key.encode()).digest()


def test_a_whole_file_becomes_its_policy():
    settings = read(FLEET)
    long, chat = settings.policy.routes
    assert long.match.prompt_tokens == TokenRange(4096)
    assert (long.pools, long.min_share, long.queue_timeout_s) == ({"long": 1}, 0.2, 20)
    assert (chat.slo, chat.borrow, chat.min_share) == (Slo(0.4, 0.04), ("long",), 0.1)
    assert settings.connections["chat"].backends == ("http://chat-0:8000", "http://chat-1:8000")
    assert settings.policy.tenants["search"].tokens_per_minute == 2_000_000
    assert settings.access.keys == {digest("sk-search"): "search"}
    assert settings.redis.url == "redis://127.0.0.1:6379/0"
    assert settings.warnings == ()


def test_a_file_with_one_pool_gets_every_default():
    settings = read(POOL)
    assert settings == Settings(settings.policy, settings.connections)
    assert [(route.name, route.pools) for route in settings.policy.routes] == [
        ("default", {"p": 1})
    ]


@pytest.mark.parametrize(
    "raw",
    [
        FLEET.encode("utf-8-sig"),
        FLEET.encode("utf-16"),
        FLEET.encode("utf-16-le"),
        FLEET.encode("utf-16-be"),
        FLEET.encode("utf-32"),
        FLEET.replace("\n", "\r\n").encode(),
        FLEET.replace("\n", "\r").encode(),
        FLEET.replace("  ", "\u00a0 ").encode(),
        f"---\nversion: 1\n{FLEET}...\n".encode(),
        f"{FLEET}---\n".encode(),
        f"```yaml\n{FLEET}```\n".encode(),
    ],
    ids=range(11),
)
def test_a_file_means_the_same_however_it_was_saved(raw, tmp_path):
    (tmp_path / "weir.yaml").write_bytes(raw)
    assert load_settings(tmp_path / "weir.yaml") == read(FLEET)


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("128", '"128"'),
        ("128", "128.0"),
        ("128", "${WEIR_TEST_UNSET:-128}"),
        ("2048", "2K"),
        ("2048", "2,048"),
        ("2000000", "2M"),
        ("2000000", "2_000_000"),
        ("2000000", "2e6"),
        ("400ms", "0.4 s"),
        ("400ms", "0.4"),
        ("20s", "20"),
        ("20s", "20 Seconds"),
        ("0.2", "20%"),
        ("http://long-0:8000", "http://long-0:8000/"),
        ("http://long-0:8000", "HTTP://Long-0:8000/v1/"),
        ("http://long-0:8000", "long-0:8000"),
        ("[http://long-0:8000]", "http://long-0:8000"),
        ("[http://chat-0:8000, http://chat-1:8000]", "chat-0:8000, chat-1:8000"),
        ("[long]", "long"),
        ("pools:", "recording: false\ntls: off\nx-notes: {a: b}\npools:"),
        ("127.0.0.1:8080", "8080"),
        ("127.0.0.1:8080", "http://127.0.0.1:8080/"),
        ("redis://127.0.0.1:6379/0", "{url: 127.0.0.1:6379/0}"),
        ('["${SEARCH_KEY}"]', "[${SEARCH_KEY}]"),
        ('["${SEARCH_KEY}"]', "${SEARCH_KEY}"),
        ('["${SEARCH_KEY}"]', "[sk-search, ${WEIR_TEST_UNSET:-}]"),
        ('["${SEARCH_KEY}"]', "{env: SEARCH_KEY}"),
        ('["${SEARCH_KEY}"]', f"[{{sha256: {digest('sk-search').hex().upper()}}}]"),
        ('["${SEARCH_KEY}"]', f"['sha256:{digest('sk-search').hex()}']"),
        ("pool: chat", "pool: chat\n    mode: null\n    order: Cheapest\n    background: no"),
    ],
)
def test_ordinary_spellings_mean_the_same(usual, other):
    assert usual in FLEET
    assert read(FLEET.replace(usual, other)) == read(FLEET)


def test_text_is_never_taken_for_another_type():
    settings = read("pools: {no: a:1, 1.10: b:1}\ntenants: [{name: on, keys: [0123, 1e3]}]")
    assert list(settings.policy.pools) == ["no", "1.10"]
    assert settings.access.keys == {digest("0123"): "on", digest("1e3"): "on"}


def test_a_variable_is_text_and_cannot_add_settings(monkeypatch):
    monkeypatch.setenv("TOKEN", "x,mode:observe#${SEARCH_KEY}'\"")
    settings = read(POOL + "admin_token: ${TOKEN}  # ${WEIR_TEST_UNSET}")
    assert settings.admin_token == "x,mode:observe#${SEARCH_KEY}'\""
    assert read(POOL + "admin_token: a$${B}").admin_token == "a${B}"


def test_anchors_and_merges_share_settings():
    pools = read("""
        pools:
          a: &engine {backends: a:1, max_num_seqs: 8, max_num_batched_tokens: &budget 4k}
          b: {<<: *engine, backends: b:1, max_prefill_backlog_tokens: *budget}
        """).policy.pools
    assert (pools["b"].backends, pools["b"].max_num_seqs) == (("http://b:1",), 8)
    assert pools["b"].max_prefill_backlog_tokens == 4000


@pytest.mark.parametrize("merges", ["<<: [*small, *large]", "<<: *small, <<: *large"])
def test_of_several_merged_mappings_the_first_wins(merges):
    pool = read(f"""
        x-base: &base {{max_num_seqs: 1, max_model_len: 99}}
        x-small: &small {{<<: *base, max_num_seqs: 8}}
        x-large: &large {{<<: *base, max_num_seqs: 64, max_num_batched_tokens: 512}}
        pools: {{a: {{backends: a:1, {merges}}}}}
        """).policy.pools["a"]
    assert (pool.max_num_seqs, pool.max_num_batched_tokens, pool.max_model_len) == (8, 512, 99)


def test_discovered_and_ipv6_backends_keep_their_form():
    settings = read("listen: '[::1]:80'\npools: {p: [dns+https://x.svc:443/v1, '[::1]:8000']}")
    assert settings.policy.pools["p"].backends == ("dns+https://x.svc", "http://[::1]:8000")
    assert settings.listen == Address("::1", 80)


def test_a_pool_named_long_takes_the_long_prompts_by_default():
    long, short = read("pools: {long: l:1, main: m:1}").policy.routes
    assert (long.pools, long.match.prompt_tokens.least) == ({"long": 1}, 4096)
    assert (short.pools, short.borrow) == ({"main": 1}, ("long",))


def test_other_pools_get_a_route_each_and_a_warning():
    settings = read("pools: {llama: l:1, qwen: q:1}")
    assert [route.name for route in settings.policy.routes] == ["llama", "qwen"]
    assert any("first pool that serves its model" in warning for warning in settings.warnings)


def test_default_shares_shrink_to_fit_any_number_of_routes():
    routes = "".join(f"- {{name: r{n}, match: {{models: m{n}}}}}\n" for n in range(40))
    policy = read(f"{POOL}routes:\n{routes}- {{name: big, min_share: 60%}}").policy
    assert [route.min_share for route in policy.routes] == [0.01] * 40 + [0.6]


def test_a_background_route_waits_for_hours_and_has_no_share():
    [route] = read(POOL + "routes: [{background: true}]").policy.routes
    assert (route.queue_timeout_s, route.min_share, route.max_backend_share) == (21600, 0, 0.5)


def test_files_are_found_beside_the_configuration(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    (tmp_path / "keys").write_bytes("# rotated in May\r\nsk-1\r\n\r\nsk-2\r\n".encode("utf-8-sig"))
    (tmp_path / "backend-key").write_text("sk-vllm\n")
    (tmp_path / "weir.yaml").write_text(
        "pools: {p: {backends: https://a, ca_file: ca.pem, api_key: {file: backend-key}}}\n"
        "tls: {cert_file: pem, key_file: pem}\n"
        "tenants: [{name: t, keys: {file: keys}}]\n"
    )
    settings = load_settings(tmp_path / "weir.yaml")
    assert settings.access.keys == {digest("sk-1"): "t", digest("sk-2"): "t"}
    assert settings.connections["p"].api_key == "sk-vllm"
    assert settings.connections["p"].ca_file == str(tmp_path / "ca.pem")
    assert settings.tls.key_file == str(tmp_path / "pem")
    assert "sk-" not in repr(settings)


def test_offline_a_missing_secret_is_left_out(tmp_path):
    path = tmp_path / "weir.yaml"
    path.write_text(
        POOL + "redis: ${WEIR_TEST_UNSET}\nadmin_listen: :9\nadmin_token: {file: absent}\n"
        "tenants: [{name: a, keys: ${WEIR_TEST_UNSET}}, {name: b, keys: {file: absent}}]"
    )
    settings = load_settings(path, offline=True)
    assert list(settings.policy.tenants) == ["a", "b"]
    assert settings.warnings == ()
    with pytest.raises(ConfigError, match="WEIR_TEST_UNSET is not set"):
        load_settings(path)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("pools: {p: {backends: a:1, api_key: k}}", "pools.p.api_key: the pool is open"),
        (POOL + "routes:\n- {name: a}\n- {name: b}", "config:4: routes[1]: route 'b' can never"),
        (POOL + "routes: [{match: {objectives: gold}}]", "only with trusted_edge"),
        (POOL + "routes: [{match: {headers: {x-vip: '*'}}, priority: 1}]", "raise its own"),
        ("pools: {p: a:1, q: b:1}\nroutes: [{pool: p}]", "pools.q: no route sends traffic"),
        (POOL + "admin_listen: 0.0.0.0:9000", "no admin_token"),
        (POOL + "tenants: [{name: t, keys: ['${WEIR_TEST_UNSET:-}']}]", "holds no key"),
        (
            POOL + "routes: [{match: {max_prompt_tokens: 4k}}, {match: {min_prompt_tokens: 4K}}]",
            "no route takes a prompt of 4,001 tokens",
        ),
    ],
)
def test_a_likely_slip_is_a_warning(text, warning):
    assert warning in "\n".join(read(text).warnings)


def test_engine_limits_may_be_left_out_or_given_singly():
    assert read("pools: {p: a:1, q: b:1}\nroutes: [{pool: p, borrow: q}]").warnings == ()
    assert read("pools: {p: {backends: a:1, max_num_seqs: 4096}}").warnings == ()


def test_flags_say_the_same_as_a_file():
    flags = {
        "backend": ["chat-0:8000", "http://chat-1:8000/v1"],
        "long_backend": ["long-0:8000"],
        "ttft": "400ms",
        "tpot": "40ms",
        "max_num_seqs": "128",
        "long_max_num_seqs": "32",
        "mode": "observe",
    }
    assert settings_from_flags(flags) == read("""
        mode: observe
        pools:
          chat: {backends: [chat-0:8000, chat-1:8000], max_num_seqs: 128}
          long: {backends: [long-0:8000], max_num_seqs: 32}
        routes:
          - {name: long-document, match: {min_prompt_tokens: 4096}, pool: long, slo: {tpot: 40ms}}
          - {name: short-chat, pool: chat, borrow: long, slo: {ttft: 400ms, tpot: 40ms}}
        """)


def test_a_mistake_in_a_flag_names_the_flag():
    with pytest.raises(ConfigError) as raised:
        settings_from_flags({"backend": ["ftp://a"], "tpot": "40", "max_num_batched_tokens": "0"})
    assert [line.partition(":")[0] for line in str(raised.value).splitlines()] == [
        "--backend",
        "--max-num-batched-tokens",
        "--tpot",
    ]


def test_a_written_policy_reads_back_the_same_and_holds_no_key():
    policy = read("""
        mode: observe
        trusted_edge: true
        limits: {max_queued: 0, max_queued_bytes: 1GiB}
        models: {llama: {aliases: [gpt, "$${x}"]}}
        pools:
          a: {backends: a:1, models: llama, kv_cache_tokens: 1000, prefix_affinity: false}
          "no": {backends: "[::1]:1", max_model_len: 8K, max_prefill_backlog_tokens: 100}
        routes:
          - name: one
            match:
              {max_uncached_tokens: 0, min_total_tokens: 9, paths: /v1/messages, tenants: t,
               models: gpt, objectives: gold, headers: {X-A: "*", x-b: [1, true]}}
            split: {a: 95, "no": 5}
            slo: {ttft: 1.5s, itl: 80ms}
            min_share: 0
            queue_timeout: 0
            max_queued: 0
            mode: enforce
          - {name: two, pool: a, background: true, max_backend_share: 1, order: fifo, priority: -2}
        tenants: [{name: t, keys: sk-secret, weight: 2, routes: one, requests_per_minute: 5}]
        """).policy
    assert policy.mode is Mode.OBSERVE
    written = policy_to_yaml(policy)
    assert read(written).policy == policy
    assert "sk-secret" not in written


@pytest.mark.parametrize(("setting", "waits_s"), [("", 240), ("queue_timeout: 30s", 30)])
def test_a_queue_timeout_that_is_written_binds_sessions_too(setting, waits_s):
    text = f"pools: {{p: {{backends: [a:1]}}}}\nroutes: [{{name: r, {setting}}}]"
    policy = settings_from_text(text).policy
    assert policy.routes[0].session_timeout_s == waits_s
    assert settings_from_text(policy_to_yaml(policy)).policy == policy
