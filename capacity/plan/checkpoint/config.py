"""Reads a Hugging Face config.json into a `Model`, or says what about it is not modelled."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from capacity.plan.checkpoint.attention import attention_block, is_compressed
from capacity.plan.checkpoint.feed_forward import dense_block, expert_block
from capacity.plan.checkpoint.fields import Fields, as_fields, not_modelled
from capacity.plan.checkpoint.layers import FeedForward, LayerSpec, Mixer, layer_specs
from capacity.plan.checkpoint.quantisation import (
    Quantisation,
    declares_fp8_kv,
    read_quantisation,
    uniform,
)
from capacity.plan.checkpoint.recurrent import recurrent_block
from capacity.plan.errors import PlanError
from capacity.plan.model.precision import Precision
from capacity.plan.model.structure import Context, Layer, Matrix, Model

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
_ENCODER_SECTIONS = ("vision_config", "audio_config")

# A field that starts with one of these, and is set, gives an architecture away.
_NOT_MODELLED = {
    "an encoder and a decoder": ("is_encoder_decoder", "cross_attention_layers"),
    "Mamba-1 layers": ("mamba_dt_rank",),
    "attention blocks that layers share": ("num_mem_blocks",),
    "layers that run more than once": ("n_recurrent_loops", "H_cycles", "total_ut_steps"),
    "two attention blocks in a layer": ("zero_expert_num",),
    "alternating updates": ("altup_num_inputs",),
    "convolutions inside attention": ("cca_time", "number_of_conv_states", "use_sconv"),
    "tables of n-grams": ("ngram_vocab", "engram_"),
    "attention settings of its own": ("attn_config",),
    "layers that share a KV cache in pairs": ("use_cla",),
}
# These are understood only if some layer turns out to have the feature.
_RECURRENT_SIGNS = ("mamba_", "ssm_", "state_size", "linear_attn", "linear_num_", "linear_conv_")
_SPARSE_SIGNS = ("index_topk", "indexer_", "sparse_attention", "sparse_config")
_NOT_DECODERS = ("mpnet", "electra", "vit", "clip", "rwkv")

# vLLM takes the smallest of these, and multiplies it by a RoPE factor of any other type.
_LENGTHS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)
_ALREADY_SCALED = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")


def read_model(
    name: str,
    config: Mapping[str, Any],
    precision: Precision | None = None,
    kv_value_bytes: int | None = None,
    on_sm100: bool = False,
) -> Model:
    """`precision` and `kv_value_bytes` replace what the checkpoint declares."""
    outer = Fields(config)
    section = next((key for key in _TEXT_SECTIONS if outer.mapping(key)), None)
    fields = outer | outer.mapping(section) if section else outer
    _refuse_if_not_modelled(fields)

    declared = fields.section("quantization_config")
    declared = declared if declared.values else fields.section("compression_config")
    activation_bytes = 4 if precision and precision.math_bits == 32 else 2
    kv_value_bytes, kv_cache_flag = _kv_cache(
        fields, declared, kv_value_bytes, activation_bytes, on_sm100
    )
    layers = [_layer(spec, kv_value_bytes, activation_bytes) for spec in layer_specs(fields)]
    _refuse_if_unread(fields, layers)
    quantisation, stack = _quantised(layers, declared, fields, precision)

    hidden, vocab = fields.required("hidden_size"), fields.required("vocab_size")
    tied = fields.flag("tie_word_embeddings")
    encoders = sum(_encoder_weights(outer.section(key), hidden) for key in _ENCODER_SECTIONS)
    tables = (0 if tied else vocab * hidden) + len(stack) * _per_layer_table(fields)
    head_precision = quantisation.plain if tied else quantisation.of_head()
    return Model(
        name=name,
        stack=stack,
        hidden_size=hidden,
        vocab_size=vocab,
        head=Matrix((), vocab * hidden, precision=head_precision),
        tied_embeddings=tied,
        inputs=(Matrix((), tables + encoders, used=0, precision=quantisation.plain),),
        context=_context(fields, section),
        precision=_commonest_precision(stack),
        kv_value_bytes=kv_value_bytes,
        kv_cache_flag=kv_cache_flag,
        least_step_tokens=fields.optional("least_step_tokens") if encoders else 0,
        has_encoder=any(outer.mapping(key) for key in _ENCODER_SECTIONS),
        latent_attention=bool(fields.get("kv_lora_rank")),
        known_family=fields.is_known_family or not fields.family,
    )


def _first_set(fields: Fields, prefixes: tuple[str, ...]) -> str | None:
    return next((k for k, value in fields.values.items() if value and k.startswith(prefixes)), None)


def _refuse_if_not_modelled(fields: Fields) -> None:
    for feature, prefixes in _NOT_MODELLED.items():
        if key := _first_set(fields, prefixes):
            raise not_modelled(f"{feature} ({key[:40]})")
    if fields.family in ("mamba", "falcon_mamba"):
        raise not_modelled("Mamba-1 layers")
    if "bert" in fields.family or fields.family in _NOT_DECODERS:
        raise PlanError(
            f"this architecture is not modelled: {fields.family} is not a transformer decoder"
        )


def _refuse_if_unread(fields: Fields, layers: list[Layer]) -> None:
    """Taking an unfamiliar hybrid or mixture of experts for a plain model would be far out."""
    blocks = {block for layer in layers for block in layer}
    caches = [cache for block in blocks for cache in block.attention]
    is_listed = fields.get("layer_types") or fields.get("hybrid_override_pattern")
    has_state = any(block.state for block in blocks)
    if not (has_state or is_listed) and (key := _first_set(fields, _RECURRENT_SIGNS)):
        raise not_modelled(f"state-space or linear-attention layers in unknown places ({key[:40]})")
    is_sparse = is_compressed(fields) or any(cache.most_read for cache in caches)
    if not is_sparse and (key := _first_set(fields, _SPARSE_SIGNS)):
        raise not_modelled(f"sparse attention of an unknown kind ({key[:40]})")
    if fields.get("num_experts") is None:
        for key, value in fields.values.items():
            if value and "experts" in key.lower():
                raise not_modelled(f"experts ({key[:40]})")
    if not has_state and all(cache.borrowed for cache in caches):
        raise not_modelled("no layer with a cache of its own")


def _kv_cache(
    fields: Fields, declared: Fields, given: int | None, activation_bytes: int, on_sm100: bool
) -> tuple[int, str | None]:
    """The size of a value, and the --kv-cache-dtype that makes vLLM use it."""
    if is_compressed(fields):
        if given == 2:
            raise PlanError("vLLM keeps this model's KV cache in FP8; leave out --kv-cache-dtype")
        return 1, "fp8"
    is_sparse_glm = fields.family.startswith("glm") and fields.get("index_topk") is not None
    unasked = on_sm100 and is_sparse_glm  # vLLM's own choice
    if given == 1 or (given is None and (unasked or declares_fp8_kv(declared))):
        return 1, "fp8"
    if given and (
        unasked or declared.get("kv_cache_scheme") or declared.get("kv_cache_quant_algo")
    ):
        return given, "float16" if fields.text("dtype") == "float16" else "bfloat16"
    return given or activation_bytes, None


def _layer(spec: LayerSpec, kv_value_bytes: int, activation_bytes: int) -> Layer:
    blocks = []
    if spec.mixer in (Mixer.FULL, Mixer.WINDOW, Mixer.BOTH):
        blocks.append(attention_block(spec.fields, spec.mixer is Mixer.WINDOW, kv_value_bytes))
    if spec.mixer in (Mixer.RECURRENT, Mixer.BOTH):
        blocks.append(recurrent_block(spec.fields, activation_bytes))
    if spec.feed_forward is FeedForward.DENSE:
        blocks.append(dense_block(spec.fields))
    if spec.feed_forward is FeedForward.EXPERTS:
        blocks.append(expert_block(spec.fields))
    return tuple(blocks)


def _quantised(
    layers: list[Layer], declared: Fields, fields: Fields, given: Precision | None
) -> tuple[Quantisation, tuple[Layer, ...]]:
    """Naming the precision that a checkpoint has anyway keeps its own lists."""
    try:
        quantisation = read_quantisation(declared, fields)
        stack = quantisation.apply(layers)
        if given is None or given.name == _commonest_precision(stack).name:
            return quantisation, stack
    except PlanError:
        if given is None:
            raise
    assert given is not None
    quantisation = uniform(given)
    if given.name == "mxfp4" and any(block.experts for layer in layers for block in layer):
        quantisation = replace(quantisation, linear=quantisation.plain, experts=given)
    return quantisation, quantisation.apply(layers)


def _commonest_precision(stack: tuple[Layer, ...]) -> Precision:
    weights: Counter[Precision] = Counter()
    for matrix in (matrix for layer in stack for block in layer for matrix in block.matrices):
        weights[matrix.precision] += matrix.weights
    return weights.most_common(1)[0][0]


def _per_layer_table(fields: Fields) -> int:
    rows = fields.optional("vocab_size_per_layer_input") or fields.required("vocab_size")
    return rows * fields.optional("hidden_size_per_layer_input")


def _context(fields: Fields, section: str | None) -> Context:
    declared = [length for name in _LENGTHS if (length := fields.optional(name))]
    longest = fields.optional("model_max_length") or min(declared, default=0)
    rope = fields.mapping("rope_scaling") or fields.mapping("rope_parameters")
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    factor, default, with_yarn = 1.0, 0, 0
    for scaling in (as_fields("rope_parameters", each) for each in by_layer_type or [rope]):
        kind = scaling.text("rope_type") or scaling.text("type")
        if kind not in _ALREADY_SCALED and "gemma3" not in fields.family:
            factor = scaling.number("factor", factor)
        elif kind == "yarn":
            trained = scaling.optional("original_max_position_embeddings") or longest
            with_yarn = int(trained * scaling.number("factor", 1))
        elif kind in ("su", "longrope"):
            default = fields.optional("original_max_position_embeddings")
    longest = int(longest * factor)
    return Context(longest or None, default or longest or None, with_yarn, section)


def _encoder_weights(encoder: Fields, text_hidden: int) -> int:
    """A transformer over images or sound, and its projection into the text's hidden state."""

    def size(*names: str) -> int:
        found = (name for name in names if not isinstance(encoder.get(name), list))
        return next(filter(None, map(encoder.optional, found)), 0)

    hidden = size("embed_dim", "hidden_size", "vt_hidden_size", "width")
    layers = size("num_hidden_layers", "depth", "vt_num_hidden_layers", "layers", "encoder_layers")
    width = size("intermediate_size", "vt_intermediate_size", "encoder_ffn_dim") or 4 * hidden
    matrices = size("mlp_matrices") or (3 if encoder.text("hidden_act") == "silu" else 2)
    merged = hidden * (size("spatial_merge_size") or 1) ** 2
    projections = 1 + len(encoder.items("deepstack_visual_indexes"))
    tower = layers * hidden * (4 * hidden + matrices * width)
    return tower + projections * merged * (merged + text_hidden)
