"""A plan as report blocks, for the terminal and for HTML."""

from collections.abc import Iterator

from admission.policy import Slo
from capacity.figures import describe_slo, ms, share
from capacity.headroom import NO_HEADROOM, Headroom
from capacity.plan.check import BurstCheck
from capacity.plan.evidence import MEANINGS, Provenance, caveats, evidence, gaps
from capacity.plan.flags import vllm_flags
from capacity.plan.gpus import GIB, GPUS
from capacity.plan.model_sources import load_model, presets
from capacity.plan.outline import LongRoute
from capacity.plan.pools import SizedPool
from capacity.plan.replay import Replay
from capacity.plan.result import EstimatedPlan, MeasuredPlan
from capacity.plan.search import SESSION_KV_SHARE, Question, Recommendation
from capacity.plan.steady_state import Limit, SteadyState
from capacity.report import Block, Code, Heading, LineChart, Series, Table, Text
from capacity.simulation.holding import REQUIRED_ATTAINMENT
from capacity.units import format_duration

_SHOWN_LAYOUTS = 10
_SHOWN_REJECTIONS = 6
_CHARTED_LAYOUTS = 4
_CHART_POINTS = 30
_CHART_REACH = 1.15  # of capacity: far enough to show the cliff
_NO_FLEET = "No fleet keeps the targets in simulation. Loosen them, or try a faster GPU or layout."
_LIMIT_NAMES = {
    Limit.TPOT: "TPOT",
    Limit.TTFT: "TTFT",
    Limit.KV: "KV cache",
    Limit.SLOTS: "slots",
    Limit.TOKEN_BUDGET: "token budget",
    Limit.THROUGHPUT: "throughput",
}


def estimated_blocks(plan: EstimatedPlan) -> Iterator[Block]:
    question = plan.answer.question
    model = question.model
    yield Text(_verdict(plan), strong=True)
    yield Text(
        f"Model: {model.name}, {_billions(model.parameters)} parameters in "
        f"{model.precision.name}, with {8 * model.kv_value_bytes}-bit KV."
    )
    shared = plan.pools[0] if len(plan.pools) == 1 else None
    targets = _targets(shared.slo, shared.long_route) if shared else describe_slo(question.slo)
    yield Text(f"Load: {_demand(question)}; {targets}.")
    yield Text(f"Rate and lengths: {question.load.origin}.")

    split = len(plan.pools) > 1
    for pool in plan.pools:
        yield from _pool_blocks(pool, plan)
    if plan.answer.fleets:
        title = "Layouts for one shared pool" if split else "Layouts, cheapest first"
        is_simulated = bool(plan.replays) or not all(c.passed for c in plan.checks.values())
        yield Heading(f"{title}, as estimated" if is_simulated else title)
        yield from _layout_blocks(plan.answer, with_sizes=not is_simulated)
    if plan.answer.rejections:
        yield Heading("Ruled out for one shared pool" if split else "Ruled out")
        yield from _rejection_blocks(plan.answer)
    yield Heading("How far to trust this")
    yield from _trust_blocks(plan)


def measured_blocks(plan: MeasuredPlan) -> Iterator[Block]:
    gpus = plan.replicas * plan.layout.gpus
    verdict = f"{_count(plan.replicas, 'replica')} on {_count(gpus, 'GPU')}."
    yield Text(verdict if plan.holds else _NO_FLEET, strong=True)
    yield Text(f"Load: {_rate(plan.rate_rps)} req/s, {plan.origin}.")
    yield Text(f"Based on {MEANINGS[Provenance.MEASURED]}")
    yield Heading("Margins")
    if plan.replay is None:
        yield _arithmetic(plan.rate_rps, plan.capacity_rps, plan.headroom)
        return
    yield Text(
        f"Each simulated replica keeps {_rate(plan.capacity_rps)} req/s of these requests, at "
        f"steady arrivals, within {_targets(plan.slo, plan.long_route)}."
    )
    yield from _replay_blocks(plan.replay, plan.headroom)


def catalogue_blocks() -> Iterator[Block]:
    yield Heading("Model presets")
    models = [load_model(name) for name in presets()]
    yield Table(
        ["--model", "Parameters", "Kind", "Weights"],
        [
            [m.name, _billions(m.parameters), "MoE" if m.experts else "dense", m.precision.name]
            for m in models
        ],
    )
    yield Heading("GPUs")
    rows = []
    for gpu in GPUS.values():
        figures = (gpu.memory_gib, gpu.bandwidth_gb_s, gpu.tflops, gpu.link_gb_s)
        rows.append([gpu.name, *(f"{figure:,.0f}" for figure in figures)])
    yield Table(["--gpu", "Usable GiB", "Memory GB/s", "16-bit TFLOPS", "Link GB/s"], rows)


def _verdict(plan: EstimatedPlan) -> str:
    answer = plan.answer
    gpu = answer.question.gpu.name
    if not plan.pools:
        if any(rejection.fits for rejection in answer.rejections):
            return f"No layout on {gpu} meets the targets. Loosen them, or try a faster GPU."
        return f"No layout on {gpu} has the memory for this model and context."
    if not plan.holds:
        return _NO_FLEET
    if len(plan.pools) == 1:
        fleet = plan.pools[0].fleet
        replicas = _count(fleet.replicas, "replica")
        return f"{plan.gpus:,} x {gpu}: {replicas} of {fleet.deployment.layout}."
    shared = "One shared pool cannot meet the targets."
    if plan.replays or plan.checks:
        shared = ""  # it was not simulated, so the two would not compare
    elif answer.best:
        shared = (
            "One shared pool, where long prompts hold up short ones, "
            f"would take {answer.best.gpus:,}."
        )
    return (
        f"{plan.gpus:,} x {gpu} in two pools, with prompts of "
        f"{plan.pools[1].min_prompt_tokens:,} tokens or more in the long one. {shared}"
    ).rstrip()


def _demand(question: Question) -> str:
    shape = question.load.shape
    cached = f" ({shape.cached_tokens:,.0f} cached)" if shape.cached_tokens >= 1 else ""
    each = f" for each of a request's {shape.sequences:,.1f} sequences" * (shape.sequences >= 1.05)
    return (
        f"{_rate(question.load.rate_rps)} req/s, {shape.prompt_tokens:,.0f} tokens in{cached}, "
        f"{shape.output_tokens:,.0f} out{each}"
    )


def _targets(slo: Slo, long: LongRoute | None) -> str:
    if long is None:
        return describe_slo(slo)
    return (
        f"{describe_slo(slo)}, and from {long.min_prompt_tokens:,} tokens {describe_slo(long.slo)}"
    )


def _pool_blocks(pool: SizedPool, plan: EstimatedPlan) -> Iterator[Block]:
    question, fleet = pool.answer.question, pool.fleet
    deployment = fleet.deployment
    split = len(plan.pools) > 1
    title = f"The {pool.name} pool" if split else "The pick"
    sized = f"{title}: {_count(fleet.replicas, 'replica')} of {deployment.layout}"
    yield Heading(sized if plan.holds else f"Tried: {deployment.layout}")
    if split:
        yield Text(f"Load: {_demand(question)}; {describe_slo(question.slo)}.")
    yield Text(
        f"Limited by {_LIMIT_NAMES[fleet.capacity.limited_by]}. Each GPU holds "
        f"{deployment.weight_bytes / GIB:.1f} GiB of weights and "
        f"{deployment.kv_bytes / GIB:.1f} GiB of KV cache."
    )
    if held := question.load.sessions:
        room_tokens = SESSION_KV_SHARE * deployment.kv_tokens(question.load.shape.context_tokens)
        yield Text(
            f"Working set: {held.agents:,.0f} sessions at once keep {held.tokens:,.0f} tokens "
            f"cached, and a replica has room for {room_tokens:,.0f}."
        )
    if pool.name in plan.replays:
        yield from _replay_blocks(plan.replays[pool.name], question.headroom)
    else:
        yield _arithmetic(question.load.rate_rps, fleet.capacity.rate_rps, question.headroom)
    if pool.name in plan.checks:
        yield from _check_blocks(plan.checks[pool.name])
    yield Text("vLLM flags:")
    yield Code(vllm_flags(deployment, question.context_tokens))
    yield from _charts(pool.answer)


def _arithmetic(rate_rps: float, capacity_rps: float, headroom: Headroom) -> Table:
    replicas = headroom.replicas_for(rate_rps, capacity_rps)
    load, capacity = _rate(rate_rps), _rate(capacity_rps)
    after_burst = _rate(headroom.after_burst_margin(capacity_rps))
    return Table(
        ["Step", "req/s a replica", "Replicas"],
        [
            [
                "Capacity",
                capacity,
                f"ceil({load} / {capacity}) = {NO_HEADROOM.replicas_for(rate_rps, capacity_rps):,}",
            ],
            [
                "Burst margin",
                f"{capacity} x (1 - {headroom.burst_margin:g}) = {after_burst}",
                f"ceil({load} / {after_burst}) = {replicas - headroom.spare:,}",
            ],
            [
                "Spare",
                f"{after_burst} x ({replicas:,} - {headroom.spare}) / {replicas:,} = "
                f"{_rate(headroom.planned_rate(capacity_rps, replicas))}",
                f"{replicas - headroom.spare:,} + {headroom.spare} = {replicas:,}",
            ],
        ],
    )


def _replay_blocks(replay: Replay, headroom: Headroom) -> Iterator[Block]:
    if not replay.trials:
        yield Text(
            "Even on an idle replica, too many requests miss their targets or exceed the context."
        )
        return
    yield Text(
        f"Simulated behind Weir: the trace's peak, {replay.requests:,} requests from "
        f"{replay.start_s:,.0f} to {replay.end_s:,.0f} s. "
        f"A fleet holds with {REQUIRED_ATTAINMENT:.0%} in target on every route."
    )
    rows = [
        [
            "as traced" if trial.speed_up == 1 else f"{trial.speed_up:.3g} times as fast",
            f"{trial.replicas_up:,}",
            share(trial.attainment) if trial.attainment else f"<{REQUIRED_ATTAINMENT:.0%}",
            "holds" if trial.holds else "fails",
        ]
        for trial in replay.trials
    ]
    yield Table(["Arrivals", "Replicas up", "Worst route", ""], rows)
    if replay.replicas:
        yield Text(
            f"That is {replay.replicas_before_margins:,} before margins, "
            f"{replay.replicas - headroom.spare:,} with a burst margin of "
            f"{headroom.burst_margin:g}, and {replay.replicas:,} with "
            f"{_count(headroom.spare, 'spare')}."
        )


def _charts(answer: Recommendation) -> Iterator[Block]:
    question = answer.question
    ttft, tpot = [], []
    for fleet in answer.fleets[:_CHARTED_LAYOUTS]:
        state = SteadyState(fleet.deployment, question.load.shape)
        step_rps = fleet.capacity.rate_rps * _CHART_REACH / _CHART_POINTS
        points = [state.at_rate(step_rps * index) for index in range(_CHART_POINTS + 1)]
        layout = fleet.deployment.layout
        ttft.append(Series(str(layout), [(p.rate_rps, p.ttft_s * 1000) for p in points]))
        tpot.append(Series(str(layout), [(p.rate_rps, p.tpot_s * 1000) for p in points]))
    slo = question.slo
    for name, series, target_s in (("TTFT", ttft, slo.ttft_s), ("TPOT", tpot, slo.tpot_s)):
        targets = {f"target {format_duration(target_s)}": target_s * 1000} if target_s else {}
        yield LineChart(f"Estimated {name}", "req/s a replica", "ms", series, targets, log_y=True)


def _layout_blocks(answer: Recommendation, with_sizes: bool) -> Iterator[Block]:
    question = answer.question
    rows = [
        [
            str(fleet.deployment.layout),
            f"{fleet.gpus:,}",
            f"{fleet.replicas:,}",
            _rate(fleet.capacity.rate_rps),
            _LIMIT_NAMES[fleet.capacity.limited_by],
            f"{fleet.deployment.kv_tokens(question.load.shape.context_tokens):,}",
            evidence(fleet.deployment, question),
        ]
        for fleet in answer.fleets
    ]
    columns = ["Layout", "GPUs", "Replicas", "req/s each", "Limited by", "KV tokens", "Evidence"]
    if not with_sizes:  # beside a simulated fleet, they would be a second answer
        columns, *rows = ([row[0], *row[3:]] for row in (columns, *rows))
    yield Table(columns, rows[:_SHOWN_LAYOUTS], marked_row=0 if with_sizes else None)
    if len(rows) > _SHOWN_LAYOUTS:
        yield Text(f"--json lists {len(rows) - _SHOWN_LAYOUTS} more.")


def _rejection_blocks(answer: Recommendation) -> Iterator[Block]:
    # The layouts that were nearest to working say most.
    rejections = sorted(
        answer.rejections, key=lambda r: (not r.fits, -r.deployment.layout.tp * r.fits)
    )
    rows = [[str(rejection.deployment.layout), rejection.reason] for rejection in rejections]
    yield Table(["Layout", "Why"], rows[:_SHOWN_REJECTIONS])
    if len(rows) > _SHOWN_REJECTIONS:
        yield Text(f"--json lists {len(rows) - _SHOWN_REJECTIONS} more.")


def _check_blocks(check: BurstCheck) -> Iterator[Block]:
    wanted = f"{REQUIRED_ATTAINMENT:.0%} of requests in target"
    if check.passed:
        verdict = f"In the simulator, the pick keeps {wanted} under bursts, with its spares down."
    elif check.replicas_needed:
        verdict = (
            f"In the simulator, that estimate falls short of {wanted} under bursts with its spares "
            f"down. That takes {check.replicas_needed:,} replicas, so they are the pick."
        )
    else:
        verdict = (
            f"In the simulator, no fleet that was tried keeps {wanted} under bursts: "
            "the targets are too near what an idle replica can do."
        )
    yield Text(verdict, strong=True)
    yield Table(
        ["Arrivals", "Replicas up", "In target", "Shed", "P90 TTFT ms", "P90 TPOT ms"],
        [
            [
                "Poisson" if trial.burstiness == 1 else f"bursty (CV {trial.burstiness:.1f})",
                f"{trial.replicas_up:,}",
                share(trial.attainment),
                share(trial.shed_share),
                ms(trial.ttft_p90_s),
                ms(trial.tpot_p90_s),
            ]
            for trial in check.trials
        ],
    )


def _trust_blocks(plan: EstimatedPlan) -> Iterator[Block]:
    whole = plan.answer
    picks = [(pool.fleet.deployment, pool.answer.question) for pool in plan.pools]
    shown = [(fleet.deployment, whole.question) for fleet in whole.fleets[:_SHOWN_LAYOUTS]]
    levels = {evidence(*case) for case in picks + shown}
    yield Text("These are estimates. Confirm with weir bench, then plan again with --capacity.")
    for pool, case in zip(plan.pools, picks, strict=True):
        subject = "The pick" if len(picks) == 1 else f"The {pool.name} pool"
        yield Text(f"{subject} is rated {evidence(*case)}.")
    for level in Provenance:
        if level in levels:
            yield Text(f"- {level.capitalize()}: {MEANINGS[level]}")
    yield Text("- KV sizes for full attention were within 4% of vLLM 0.19's on H100s.")
    notes = [note for case in picks + shown for note in gaps(*case)]
    for note in dict.fromkeys(notes + caveats(whole.question)):
        yield Text(f"- {note}")


def _rate(rps: float) -> str:
    return f"{rps:,.0f}" if rps >= 1000 else f"{rps:.4g}" if rps >= 100 else f"{rps:.3g}"


def _billions(count: int) -> str:
    return f"{count / 1e9:,.1f}B"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
