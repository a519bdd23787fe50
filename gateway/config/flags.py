"""`weir serve` without a file: the flags are turned into the file that says the same."""

from collections.abc import Mapping
from typing import Any

from admission.policy import LONG_PROMPT_TOKENS, LONG_ROUTE, SHORT_ROUTE
from gateway.config.load import flag_for, settings_from_mapping
from gateway.config.policy import LONG_POOL, ONLY_ROUTE
from gateway.config.problems import ConfigError, Where
from gateway.config.settings import Settings

# Top-level settings, which a flag may also give in place of a file's.
TOP_LEVEL = ("listen", "admin_listen", "admin_token", "redis", "mode")
_ONLY_POOL = "default"
_SHORT_POOL = "chat"


def settings_from_flags(flags: Mapping[str, Any]) -> Settings:
    """`flags` holds those that were given, by their names with underscores."""
    draft = _Draft(flags)
    file = draft.take((), **{name: name for name in TOP_LEVEL})
    if "long_backend" in flags:
        file |= draft.two_pools()
    elif stray := [flag_for(name) for name in flags if name.startswith("long_")]:
        raise ConfigError(f"{', '.join(stray)}: has no effect without --long-backend")
    else:
        file |= draft.one_pool()
    return settings_from_mapping(file, draft.labels)


class _Draft:
    """Writes the file's sections, and notes each setting's flag so that a mistake can name it."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        self._flags = flags
        self.labels: dict[Where, str] = {}

    def take(self, where: Where, **flag_by_setting: str) -> dict[str, Any]:
        section = {}
        for setting, flag in flag_by_setting.items():
            self.labels[*where, setting] = flag_for(flag)
            section[setting] = self._flags.get(flag)
        return section

    def one_pool(self) -> dict[str, Any]:
        return {
            "pools": {_ONLY_POOL: self._pool(_ONLY_POOL)},
            "routes": [self._route(0, ONLY_ROUTE, _ONLY_POOL, "ttft")],
        }

    def two_pools(self) -> dict[str, Any]:
        match = self.take(("routes", 0, "match"), min_prompt_tokens="long_threshold")
        match["min_prompt_tokens"] = match["min_prompt_tokens"] or LONG_PROMPT_TOKENS
        return {
            "pools": {
                _SHORT_POOL: self._pool(_SHORT_POOL),
                LONG_POOL: self._pool(LONG_POOL, prefix="long_"),
            },
            "routes": [
                self._route(0, LONG_ROUTE, LONG_POOL, "long_ttft") | {"match": match},
                self._route(1, SHORT_ROUTE, _SHORT_POOL, "ttft") | {"borrow": LONG_POOL},
            ],
        }

    def _pool(self, name: str, prefix: str = "") -> dict[str, Any]:
        where = ("pools", name)
        self.labels[where] = flag_for(f"{prefix}backend")
        section = self.take(where, backends=f"{prefix}backend", api_key="backend_api_key")
        section["backends"] = ",".join(section["backends"])  # as one flag may itself hold `a,b`
        for limit in ("max_num_seqs", "max_num_batched_tokens"):
            flag = prefix + limit if prefix + limit in self._flags else limit
            section |= self.take(where, **{limit: flag})
        return section

    def _route(self, index: int, name: str, pool: str, ttft_flag: str) -> dict[str, Any]:
        slo = self.take(("routes", index, "slo"), ttft=ttft_flag, tpot="tpot")
        timeout = self.take(("routes", index), queue_timeout="queue_timeout")
        return {"name": name, "pool": pool, "slo": slo, **timeout}
