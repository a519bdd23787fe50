"""Other tools' JSON files, each turned into the rows of an ordinary trace."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from admission.request import Outcome
from capacity.readers.columns import is_log
from capacity.readers.text import Row, TraceError

_Object = dict[str, Any]
_BLOCKED = "The log was blocked for a time, and requests that it only totals are left out."
_GUIDELLM_OUTCOMES = {
    "successful": Outcome.COMPLETED,
    "errored": Outcome.BACKEND_FAILED,
    "incomplete": Outcome.BACKEND_TIMEOUT,  # the benchmark ended first
}


def requests_in(path: Path, objects: Iterator[Row], notes: list[str]) -> Iterator[Row]:
    for number, found in objects:
        try:
            if isinstance(found.get("benchmarks"), list):
                rows = list(_guidellm(found["benchmarks"], notes))
            elif "input_lens" in found or ("total_input_tokens" in found and "completed" in found):
                rows = list(_vllm_bench(found, notes))
            elif isinstance(found.get("requests"), list):
                rows = list(_listed(found, f"{path}:{number}"))
            elif "level" in found and "logger" in found and not is_log(list(found)):
                rows = []  # one of the gateway's events, in the same file as its access log
            elif "merged_requests" in found:
                rows = []
                if _BLOCKED not in notes:
                    notes.append(_BLOCKED)
            else:
                rows = [found]
        except (KeyError, TypeError, AttributeError, RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else "a field is damaged"
            raise TraceError(f"{path}:{number}: cannot read this report: {cause}") from error
        except ValueError as error:
            raise TraceError(f"{path}:{number}: {error}") from error
        yield from zip(itertools.repeat(number), rows)


def _logged(prompt: object, output: object, outcome: Outcome, **time: object) -> _Object:
    """As the access log has it, so that a request that failed is treated as one is there."""
    row = {"request_id": "", "explanation": "", "outcome": outcome.value}
    return (
        row
        | {"prompt": prompt, "output": output}
        | {k: v for k, v in time.items() if v is not None}
    )


def _vllm_bench(result: _Object, notes: list[str]) -> Iterator[_Object]:
    if "input_lens" not in result:
        raise ValueError("this result lists no requests; run vllm bench serve with --save-detailed")
    prompts = result["input_lens"]
    lists = [
        result.get(name) or [default] * len(prompts)
        for name, default in (("start_times", None), ("output_lens", 1), ("errors", ""))
    ]
    if any(len(each) != len(prompts) for each in lists):
        raise ValueError("its lists of lengths, times and errors differ in length")
    if result.get("max_concurrency"):
        notes.append("It was run with --max-concurrency, so the server's speed set its times.")
    for prompt, at_s, output, error in zip(prompts, *lists, strict=True):
        if at_s != 0 or not error:  # some that fail are given no time
            outcome = Outcome.BACKEND_FAILED if error else Outcome.COMPLETED
            yield _logged(prompt, output, outcome, time_s=at_s)


def _guidellm(benchmarks: list[_Object], notes: list[str]) -> Iterator[_Object]:
    is_sampled = False
    for benchmark in benchmarks:
        totals = benchmark.get("metrics", {}).get("request_totals") or benchmark.get(
            "request_totals"
        )
        kept = len(benchmark["requests"].get("successful") or ())
        is_sampled |= kept < (totals or {}).get("successful", 0)
    if is_sampled:
        notes.append("GuideLLM kept only a sample of its requests, so their times were left out.")
    elif len(benchmarks) > 1:
        notes.append(f"Its {len(benchmarks)} benchmarks follow one another. See --from and --to.")
    for benchmark, (status, outcome) in itertools.product(benchmarks, _GUIDELLM_OUTCOMES.items()):
        for request in benchmark["requests"].get(status) or ():
            at_s = request.get("request_start_time") or request.get("start_time")
            if at_s is not None or outcome is Outcome.COMPLETED:
                sizes = request["prompt_tokens"], request["output_tokens"]
                yield _logged(*sizes, outcome, time=None if is_sampled else at_s)


def _listed(holder: _Object, name: str, outer: _Object | None = None) -> Iterator[_Object]:
    """An agent's session as kv-cache-tester saves it, in which a child agent is a session too."""
    outer = outer or {
        "block_size": holder.get("block_size"),
        "hash_scope": None if holder.get("hash_id_scope") == "global" else name,
    }
    for number, request in enumerate(holder["requests"]):
        if "requests" in request:
            yield from _listed(request, f"{name}/{number}", outer)
        elif "in" in request:
            kept = {key: request.get(key) for key in ("hash_ids", "think_time", "api_time")}
            sizes = {"input": request["in"], "output": request["out"]}
            yield {"session": name, "time_s": request["t"], **sizes, **kept, **outer}
        else:
            yield request
