"""One replica: a model laid out over GPUs, and its memory by vLLM's accounting.

KV cache = utilisation x GPU memory - weights - peak activations - memory outside PyTorch
"""

import math
from dataclasses import dataclass

from capacity.plan.gpus import GIB, Gpu
from capacity.plan.model import Model

DEFAULT_GPU_MEMORY_UTILIZATION = 0.92  # vLLM 0.35's
NODE_GPUS = 8

# From vLLM 0.19's start-up logs for Llama-3.1-8B on H100s.
_SAMPLER_BYTES_PER_LOGIT = 15
_OUTSIDE_TORCH_BYTES = 0.25 * GIB
_NVLINK_BUFFER_BYTES = 1.85 * GIB
# From the same logs for Qwen3-30B-A3B and Mixtral-8x7B.
_EXPERT_WORKSPACE_BYTES = 0.5 * GIB
_PCIE_BUFFER_BYTES = 0.5 * GIB  # a guess


@dataclass(frozen=True, slots=True)
class Layout:
    tp: int = 1
    pp: int = 1
    ep: int = 1  # ranks that each run attention for their own requests, and share the experts

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * self.ep

    @property
    def lanes(self) -> int:
        """Batches in flight at once. Each counts as a replica with its part of the load."""
        return self.pp * self.ep

    def __str__(self) -> str:
        sizes = {"TP": self.tp, "PP": self.pp, "EP": self.ep}
        return " x ".join(f"{kind}{size}" for kind, size in sizes.items() if size > 1) or "1 GPU"


@dataclass(frozen=True, slots=True)
class EngineOptions:
    """vLLM's flags of the same names. None leaves the choice to vLLM."""

    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    max_model_len: int | None = None
    gpu_memory_utilization: float = DEFAULT_GPU_MEMORY_UTILIZATION


@dataclass(frozen=True, slots=True)
class Deployment:
    model: Model
    gpu: Gpu
    layout: Layout = Layout()
    options: EngineOptions = EngineOptions()

    @property
    def max_num_batched_tokens(self) -> int:
        default = max(self.gpu.default_limits[1], self.options.max_num_seqs or 0)
        return self.options.max_num_batched_tokens or default

    @property
    def max_num_seqs(self) -> int:
        default = min(self.gpu.default_limits[0], self.max_num_batched_tokens)
        return self.options.max_num_seqs or default

    @property
    def slots(self) -> int:
        """Expert-parallel ranks have `max_num_seqs` each; a pipeline's stages share it."""
        return self.max_num_seqs * self.layout.ep

    @property
    def weight_bytes(self) -> float:
        """On the fullest GPU."""
        model, layout = self.model, self.layout
        in_layers = model.dense_bytes + model.expert_bytes / layout.ep
        # A pipeline keeps the input table on its first stage and the output table on its last.
        tables = 1 if model.tied_embeddings or layout.pp > 1 else 2
        unquantised = tables * model.embedding_weights + model.encoder_weights
        return (in_layers * self._stage_share + unquantised * model.activation_bytes) / layout.tp

    @property
    def activation_bytes(self) -> float:
        """The peak of vLLM's trial run: a full step, then sampling for every slot."""
        model = self.model
        per_value = self.max_num_batched_tokens * model.activation_bytes
        forward = per_value * (3 * model.mlp_width / self.layout.tp + 4 * model.hidden_size)
        logits = self.max_num_seqs * model.vocab_size
        sampling = per_value * model.hidden_size + logits * _SAMPLER_BYTES_PER_LOGIT
        return max(forward, sampling) + (_EXPERT_WORKSPACE_BYTES if model.experts else 0)

    @property
    def kv_bytes(self) -> float:
        """On each GPU. It is negative when the model does not fit."""
        outside = _OUTSIDE_TORCH_BYTES
        if self.layout.tp * self.layout.ep > 1:
            outside += _NVLINK_BUFFER_BYTES if self.gpu.has_fast_link else _PCIE_BUFFER_BYTES
        allowed = self.options.gpu_memory_utilization * self.gpu.memory_gib * GIB
        return allowed - self.weight_bytes - self.activation_bytes - outside

    def kv_tokens(self, context_tokens: float = 0) -> int:
        """The replica's cache. With sliding windows, longer contexts cost less for each token."""
        per_token = self.model.kv_bytes_per_token(self.layout.tp, context_tokens)
        return int(max(self.kv_bytes, 0) / (per_token * self._stage_share)) * self.layout.ep

    def holds(self, context_tokens: int) -> bool:
        """Whether one request of this length fits, as vLLM demands of `max_model_len`."""
        return self.kv_tokens(context_tokens) // self.layout.ep >= context_tokens

    @property
    def _stage_share(self) -> float:
        return math.ceil(self.model.layers / self.layout.pp) / self.model.layers
