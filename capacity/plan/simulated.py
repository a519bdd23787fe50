"""A model on a GPU as the simulator needs it: engine settings and a step model."""

from capacity.engine import EngineSettings
from capacity.plan.deployment import NODE_GPUS, Deployment, Layout
from capacity.plan.errors import PlanError
from capacity.plan.gpus import find_gpu
from capacity.plan.model_sources import load_model
from capacity.plan.speed import step_model
from capacity.step_model import StepModel

_TYPICAL_CONTEXT_TOKENS = 2048
# With less KV than this a replica starts, but cannot batch.
_USEFUL_KV_TOKENS = 16 * _TYPICAL_CONTEXT_TOKENS


def simulated_lane(
    deployment: Deployment, sequences: float, context_tokens: float
) -> tuple[EngineSettings, StepModel]:
    """One lane of a replica, with `sequences` decoding in the whole replica."""
    lanes = deployment.layout.lanes
    kv_tokens = deployment.kv_tokens(context_tokens) // lanes
    if not kv_tokens:
        raise PlanError("these limits leave no memory for the KV cache")
    model_len = deployment.options.max_model_len or deployment.model.max_model_len
    settings = EngineSettings(
        max_num_seqs=max(deployment.slots // lanes, 1),
        max_num_batched_tokens=deployment.max_num_batched_tokens,
        kv_cache_tokens=kv_tokens,
        max_model_len=model_len or kv_tokens,
    )
    return settings, step_model(deployment, sequences / lanes, context_tokens)


def simulated_deployment(model: str, gpu: str, tp: int | None = None) -> Deployment:
    """For `--model`, `--gpu` and `--tp`. Without `tp`, the fewest GPUs that leave room to batch."""
    card = find_gpu(gpu)
    loaded = load_model(model, gpu=card)
    sizes = [tp] if tp else [size for size in (1, 2, 4, NODE_GPUS) if loaded.splits_over(size)]
    if tp and not loaded.splits_over(tp):
        raise PlanError(
            f"the attention heads or quantised blocks of {model} cannot be split over {tp} GPUs"
        )
    options = [Deployment(loaded, card, Layout(tp=size)) for size in sizes]
    roomy = [each for each in options if each.holds(_USEFUL_KV_TOKENS) and not each.barely_fits]
    if fitting := roomy or [each for each in options if each.holds(_TYPICAL_CONTEXT_TOKENS)][-1:]:
        return fitting[0]
    raise PlanError(f"{model} does not fit on {sizes[-1]} x {card.name}; see `weir plan`")
