"""Reads a Hugging Face config.json into a `Model`, or says what about it is not modelled."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from capacity.plan.errors import PlanError
from capacity.plan.model import Attention, Experts, Model
from capacity.plan.precision import Precision, declared_precision, declares_fp8_kv

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
_MAX_COUNT = 10**9
_MAX_LAYERS = 10_000

# Other names that model families use for a field.
_SPELLINGS = {
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads", "multi_query_group_num"),
    "head_dim": ("kv_channels",),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
    "vocab_size": ("padded_vocab_size",),
    "max_position_embeddings": ("n_positions", "max_seq_len", "seq_length"),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("experts_per_token", "top_k_experts", "moe_k", "moe_topk"),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
    "shared_expert_intermediate_size": ("shared_intermediate_size",),
    "first_k_dense_replace": ("moe_layer_start_index", "num_dense_layers"),
    "decoder_sparse_step": ("interleave_moe_layer_step",),
    "sliding_window": ("attention_chunk_size",),
}

# Saved configurations leave out what equals their class's default in `transformers`.
_TIED: dict[str, Any] = {"tie_word_embeddings": True}
_UNGATED: dict[str, Any] = {"mlp_matrices": 2}
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma": _TIED,
    "gemma2": _TIED | {"sliding_window_pattern": 2},
    "gemma3": _TIED
    | {
        "head_dim": 256,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "sliding_window_pattern": 6,
    },
    "cohere": _TIED,
    "cohere2": _TIED | {"sliding_window_pattern": 4},
    "gpt_oss": {"sliding_window_pattern": 2},
    "llama4": {"sliding_window_pattern": 4, "n_shared_experts": 1},
    **dict.fromkeys(("gpt_neox", "gptj", "nemotron", "phi", "apertus", "arcee"), _UNGATED),
    **dict.fromkeys(
        ("bloom", "falcon", "gpt2", "gpt_bigcode", "mpt", "opt", "starcoder2"), _TIED | _UNGATED
    ),
}

# A field that starts with one of these, and is set, gives an architecture away.
_NOT_MODELLED = {
    "state-space (Mamba) layers": ("mamba_", "ssm_", "state_size", "hybrid_override_pattern"),
    "linear attention": ("linear_attn", "linear_num_", "linear_conv_", "attn_type_list"),
    "sparse attention": ("index_topk", "compress_ratios", "sparse_attention"),
    "layers that differ in shape": ("block_configs", "hybrid_layer_pattern", "attn_config"),
    "layers that share a KV cache": ("num_kv_shared_layers",),
    "an encoder and a decoder": ("is_encoder_decoder", "cross_attention_layers"),
}
_WINDOWED_LAYER_TYPES = ("sliding_attention", "chunked_attention")
_FULL_LAYER_TYPES = ("full_attention", "attention")


class _Fields:
    """A configuration's values, under their usual names."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self._defaults = _FAMILY_DEFAULTS.get(self.family, {})

    @property
    def family(self) -> str:
        return str(self.values.get("model_type", "")).removesuffix("_text")

    def get(self, name: str) -> Any:
        for key in (name, *_SPELLINGS.get(name, ())):
            if key in self.values:
                return self.values[key]
        return self._defaults.get(name)

    def optional(self, name: str) -> int:
        """A count, or 0 if it is not set."""
        value = self.get(name)
        if value is None:
            return 0
        if isinstance(value, list):
            raise PlanError(f"{name} differs from layer to layer, which is not modelled")
        if type(value) not in (int, float) or not 0 <= value <= _MAX_COUNT or value % 1:
            raise PlanError(f"{name} must be a whole number up to {_MAX_COUNT:,}, not {value!r}")
        return int(value)

    def required(self, name: str) -> int:
        value = self.optional(name)
        if not value:
            raise PlanError(f"{name} is missing or 0; is this a language model's config.json?")
        return value

    def section(self, name: str) -> Mapping[str, Any]:
        value = self.values.get(name, {})
        if not isinstance(value, dict):
            raise PlanError(f"{name} must be an object, not {value!r}")
        return value


def read_model(name: str, config: Mapping[str, Any], precision: Precision | None = None) -> Model:
    """`precision` replaces the one that the checkpoint declares."""
    outer = _Fields(config)
    text = next((outer.section(key) for key in _TEXT_SECTIONS if outer.section(key)), {})
    fields = _Fields({**config, **_Fields(text).values})
    _refuse_if_not_modelled(fields)

    layers = fields.required("num_hidden_layers")
    if layers > _MAX_LAYERS:
        raise PlanError(f"num_hidden_layers is {layers:,}; at most {_MAX_LAYERS:,} are supported")
    quantization = fields.section("quantization_config") or fields.section("compression_config")
    precision = precision or declared_precision(quantization)
    experts = _experts(fields, layers)
    mlp_weights, mlp_width = _feed_forward(fields, layers, experts)
    kv_value_bytes = 4 if precision.math_bits == 32 else 2
    return Model(
        name=name,
        layers=layers,
        hidden_size=fields.required("hidden_size"),
        heads=fields.required("num_attention_heads"),
        vocab_size=fields.required("vocab_size"),
        max_model_len=_max_model_len(fields),
        tied_embeddings=fields.get("tie_word_embeddings") is True,
        attention=_attention(fields, layers),
        mlp_weights=mlp_weights,
        mlp_width=mlp_width,
        experts=experts,
        latent_attention=bool(fields.optional("kv_lora_rank")),
        encoder_weights=_encoder_weights(_Fields(outer.section("vision_config"))),
        precision=precision,
        kv_value_bytes=1 if declares_fp8_kv(quantization) else kv_value_bytes,
    )


def _refuse_if_not_modelled(fields: _Fields) -> None:
    advice = "measure one replica with `weir bench`, then plan with --capacity"
    for feature, prefixes in _NOT_MODELLED.items():
        for key, value in fields.values.items():
            if value and key.startswith(prefixes):
                raise PlanError(
                    f"this architecture is not modelled: it has {feature} ({key}); {advice}"
                )
    for kind in _layer_types(fields):
        if kind not in _WINDOWED_LAYER_TYPES + _FULL_LAYER_TYPES:
            raise PlanError(f"this architecture is not modelled: it has {kind!r} layers; {advice}")
    if "bert" in fields.family or fields.family in ("mpnet", "electra", "vit", "clip", "rwkv"):
        raise PlanError(
            f"this architecture is not modelled: {fields.family} is not a transformer decoder"
        )


def _layer_types(fields: _Fields) -> list[Any]:
    kinds = fields.get("layer_types")
    return kinds if isinstance(kinds, list) else []


def _max_model_len(fields: _Fields) -> int | None:
    length = fields.optional("max_position_embeddings")
    rope = _Fields(fields.section("rope_scaling") or fields.section("rope_parameters"))
    factor = rope.get("factor")
    is_yarn = "yarn" in (rope.get("rope_type"), rope.get("type"))
    if is_yarn and isinstance(factor, int | float) and 1 <= factor <= _MAX_COUNT:
        length = max(length, int(rope.optional("original_max_position_embeddings") * factor))
    return length or None


def _attention(fields: _Fields, layers: int) -> tuple[Attention, ...]:
    if fields.optional("kv_lora_rank"):
        return (_latent_attention(fields, layers),)
    heads = fields.required("num_attention_heads")
    head_dim = fields.optional("head_dim") or max(fields.required("hidden_size") // heads, 1)
    kv_heads = fields.optional("num_key_value_heads") or heads
    if fields.get("multi_query") and not fields.get("new_decoder_architecture"):
        kv_heads = 1
    windowed_layers = _windowed_layers(fields, layers)
    windowed = _grouped_attention(fields, windowed_layers, kv_heads, head_dim)
    full = _grouped_attention(
        fields,
        layers - windowed_layers,
        fields.optional("num_global_key_value_heads") or kv_heads,
        fields.optional("global_head_dim") or head_dim,
    )
    if not windowed_layers:
        return (full,)
    windowed = replace(windowed, window=fields.required("sliding_window"))
    return (full, windowed) if full.layers else (windowed,)


def _windowed_layers(fields: _Fields, layers: int) -> int:
    if fields.get("use_sliding_window") is False or not fields.optional("sliding_window"):
        return 0
    if kinds := _layer_types(fields):
        return layers * sum(kind in _WINDOWED_LAYER_TYPES for kind in kinds) // len(kinds)
    if period := fields.optional("sliding_window_pattern"):
        return layers - layers // period
    return max(layers - fields.optional("max_window_layers"), 0)


def _grouped_attention(fields: _Fields, layers: int, kv_heads: int, head_dim: int) -> Attention:
    heads = fields.required("num_attention_heads")
    return Attention(
        layers=layers,
        weights=2 * fields.required("hidden_size") * head_dim * (heads + kv_heads),
        kv_heads=kv_heads,
        values_per_kv_head=2 * head_dim,
        flops_per_pair=4 * heads * head_dim,
    )


def _latent_attention(fields: _Fields, layers: int) -> Attention:
    hidden = fields.required("hidden_size")
    heads = fields.required("num_attention_heads")
    rank = fields.required("kv_lora_rank")
    plain_dim = fields.required("qk_nope_head_dim")
    rope_dim = fields.required("qk_rope_head_dim")
    value_dim = fields.required("v_head_dim")
    query_width = heads * (plain_dim + rope_dim)
    query_rank = fields.optional("q_lora_rank")
    query = query_rank * (hidden + query_width) if query_rank else hidden * query_width
    key_value = hidden * (rank + rope_dim) + rank * heads * (plain_dim + value_dim)
    return Attention(
        layers=layers,
        weights=query + key_value + heads * value_dim * hidden,
        kv_heads=1,
        values_per_kv_head=rank + rope_dim,
        flops_per_pair=2 * (query_width + heads * value_dim),
    )


def _weights_per_unit(fields: _Fields) -> int:
    """A gated feed-forward block has three matrices, and an older one two."""
    return (fields.optional("mlp_matrices") or 3) * fields.required("hidden_size")


def _expert_width(fields: _Fields) -> int:
    return fields.optional("moe_intermediate_size") or fields.required("intermediate_size")


def _experts(fields: _Fields, layers: int) -> Experts | None:
    count = fields.optional("num_experts")
    if count <= 1:
        # Taking an unfamiliar mixture of experts for a dense model would be far out.
        unread = [key for key, value in fields.values.items() if value and "experts" in key]
        if count == 0 and unread:
            raise PlanError(f"this architecture is not modelled: it has experts ({unread[0]})")
        return None
    per_token = fields.required("num_experts_per_tok")
    if per_token > count:
        raise PlanError(f"num_experts_per_tok is {per_token}, but there are {count} experts")
    period = fields.optional("decoder_sparse_step") or 1
    expert_layers = max(layers - fields.optional("first_k_dense_replace"), 0) // period
    weights_each = _weights_per_unit(fields) * _expert_width(fields)
    return Experts(expert_layers, count, per_token, weights_each)


def _feed_forward(fields: _Fields, layers: int, experts: Experts | None) -> tuple[int, int]:
    """The feed-forward weights outside routed experts, and the width that a token passes."""
    hidden = fields.required("hidden_size")
    if experts is None:
        if fields.optional("mlp_matrices") == 2:
            width = fields.optional("intermediate_size") or 4 * hidden
        else:
            width = fields.required("intermediate_size")
        return layers * width * _weights_per_unit(fields), width

    dense_width = fields.optional("intermediate_size_mlp") or fields.optional("intermediate_size")
    shared_width = fields.optional("shared_expert_intermediate_size")
    if fields.get("enable_moe_block"):  # Gemma keeps the dense block beside the experts
        shared_width = dense_width
    shared_width = shared_width or fields.optional("n_shared_experts") * _expert_width(fields)
    units = (layers - experts.layers) * dense_width + experts.layers * shared_width
    routers = experts.layers * experts.count * hidden
    width = shared_width + experts.per_token * _expert_width(fields)
    return units * _weights_per_unit(fields) + routers, width


def _encoder_weights(vision: _Fields) -> int:
    hidden = vision.optional("embed_dim") or vision.optional("hidden_size")
    layers = vision.optional("num_hidden_layers") or vision.optional("depth")
    width = vision.optional("intermediate_size") or 4 * hidden
    return layers * hidden * (4 * hidden + 2 * width)
