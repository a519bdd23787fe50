"""A decoder-only transformer, reduced to the counts that set its memory and speed."""

from dataclasses import dataclass

from capacity.plan.precision import BF16, Precision


@dataclass(frozen=True, slots=True)
class Attention:
    """The layers that share one kind of attention."""

    layers: int
    weights: int  # of one layer's projections
    kv_heads: int  # 1 for latent attention (MLA), whose cache every GPU keeps whole
    values_per_kv_head: int  # cached for each token, in each layer
    flops_per_pair: int  # for one token to attend to another, in each layer
    window: int | None = None

    def visible_share(self, context_tokens: float) -> float:
        """The part of a context that these layers keep and read."""
        if self.window is None or context_tokens <= self.window:
            return 1.0
        return self.window / context_tokens


@dataclass(frozen=True, slots=True)
class Experts:
    layers: int
    count: int
    per_token: int
    weights_each: int

    @property
    def weights(self) -> int:
        return self.layers * self.count * self.weights_each

    @property
    def active_weights(self) -> int:
        return self.layers * self.per_token * self.weights_each

    def share_used(self, tokens: float) -> float:
        """The part of the experts that a step reads, if routing is uniform."""
        return float(1 - (1 - self.per_token / self.count) ** tokens)


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    layers: int
    hidden_size: int
    heads: int
    vocab_size: int
    max_model_len: int | None
    tied_embeddings: bool
    attention: tuple[Attention, ...]
    mlp_weights: int  # of all layers: dense feed-forward blocks, shared experts and routers
    mlp_width: int  # the feed-forward units that one token passes through in a layer
    experts: Experts | None = None
    latent_attention: bool = False
    encoder_weights: int = 0  # a vision tower: it takes memory, and text does not use it
    precision: Precision = BF16
    kv_value_bytes: int = 2

    @property
    def embedding_weights(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def dense_weights(self) -> int:
        """The weights in the layers that every token uses."""
        return self.mlp_weights + sum(kind.layers * kind.weights for kind in self.attention)

    @property
    def parameters(self) -> int:
        tables = 1 if self.tied_embeddings else 2
        routed = self.experts.weights if self.experts else 0
        return self.dense_weights + routed + tables * self.embedding_weights + self.encoder_weights

    @property
    def activation_bytes(self) -> int:
        """The size of an activation, and of the weights that quantisation leaves alone."""
        return 4 if self.precision.math_bits == 32 else 2

    @property
    def dense_precision(self) -> Precision:
        return BF16 if self.experts and self.precision.experts_only else self.precision

    @property
    def dense_bytes(self) -> float:
        return self.dense_weights * self.dense_precision.stored_bytes

    @property
    def expert_bytes(self) -> float:
        return self.experts.weights * self.precision.stored_bytes if self.experts else 0.0

    @property
    def has_windows(self) -> bool:
        return any(kind.window is not None for kind in self.attention)

    def kv_bytes_per_token(self, tp: int, context_tokens: float) -> float:
        """On one GPU, over all layers. A KV head is never split: past one each, GPUs copy it."""
        values = 0.0
        for kind in self.attention:
            per_layer = max(kind.kv_heads / tp, 1) * kind.values_per_kv_head
            values += kind.layers * per_layer * kind.visible_share(context_tokens)
        return values * self.kv_value_bytes

    def splits_over(self, tp: int) -> bool:
        """Whether vLLM accepts this tensor-parallel size."""
        return self.heads % tp == 0 and all(
            kind.kv_heads % tp == 0 or tp % kind.kv_heads == 0 for kind in self.attention
        )
