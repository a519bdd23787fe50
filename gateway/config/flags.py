"""`weir serve` without a file: the flags are turned into the file that says the same."""

from collections.abc import Mapping
from typing import Any

from gateway.config.load import flag_for, settings_from_mapping
from gateway.config.policy import LONG_POOL, LONG_PROMPT_TOKENS
from gateway.config.problems import ConfigError, Where
from gateway.config.settings import Settings

# Top-level settings, which a flag may also give in place of a file's.
TOP_LEVEL = ("listen", "admin_listen", "admin_token", "redis", "mode")
_ENGINE_LIMITS = ("max_num_seqs", "max_num_batched_tokens")


def settings_from_flags(flags: Mapping[str, Any]) -> Settings:
    """`flags` holds those that were given, by their names with underscores."""
    labels: dict[Where, str] = {}

    def take(where: Where, **flag_by_setting: str) -> dict[str, Any]:
        labels.update({(*where, name): flag_for(flag) for name, flag in flag_by_setting.items()})
        return {name: flags.get(flag) for name, flag in flag_by_setting.items()}

    def pool(name: str, prefix: str) -> dict[str, Any]:
        labels["pools", name] = flag_for(f"{prefix}backend")
        limits = {key: prefix + key if prefix + key in flags else key for key in _ENGINE_LIMITS}
        section = take(
            ("pools", name), backends=f"{prefix}backend", api_key="backend_api_key", **limits
        )
        section["backends"] = ",".join(section["backends"])
        return section

    def route(index: int, name: str, pool: str, ttft_flag: str) -> dict[str, Any]:
        slo = take(("routes", index, "slo"), ttft=ttft_flag, tpot="tpot")
        timeout = take(("routes", index), queue_timeout="queue_timeout")
        return {"name": name, "pool": pool, "slo": slo, **timeout}

    file = take((), **{name: name for name in TOP_LEVEL})
    if "long_backend" in flags:
        match = take(("routes", 0, "match"), min_prompt_tokens="long_prompt_tokens")
        match["min_prompt_tokens"] = match["min_prompt_tokens"] or LONG_PROMPT_TOKENS
        file["pools"] = {"chat": pool("chat", ""), LONG_POOL: pool(LONG_POOL, "long_")}
        file["routes"] = [
            route(0, "long-document", LONG_POOL, "long_ttft") | {"match": match},
            route(1, "short-chat", "chat", "ttft") | {"borrow": LONG_POOL},
        ]
    elif stray := [flag_for(name) for name in flags if name.startswith("long_")]:
        raise ConfigError(f"{', '.join(stray)}: has no effect without --long-backend")
    else:
        file["pools"] = {"default": pool("default", "")}
        file["routes"] = [route(0, "default", "default", "ttft")]
    return settings_from_mapping(file, labels)
