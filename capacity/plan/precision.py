"""Number formats of weights and the KV cache, and how checkpoints declare them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from capacity.plan.errors import PlanError


@dataclass(frozen=True, slots=True)
class Precision:
    name: str
    stored_bits: float  # per weight, scales included
    math_bits: int  # of the matrix multiplications, on a GPU that has such units
    experts_only: bool = False  # everything but the routed experts stays in 16 bits

    @property
    def stored_bytes(self) -> float:
        return self.stored_bits / 8


BF16 = Precision("bf16", 16, 16)
PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("fp32", 32, 32),
        BF16,
        Precision("fp16", 16, 16),
        Precision("fp8", 8, 8),
        Precision("int8", 8, 8),
        Precision("w8a16", 8, 16),
        Precision("fp4", 4.5, 4),  # NVFP4: an 8-bit scale for every 16 weights
        Precision("mxfp4", 4.25, 16, experts_only=True),  # an 8-bit scale for every 32
        Precision("int4", 4.2, 16),  # a 16-bit scale and a zero point for every 128
    )
}
_SYNONYMS = {
    "float32": "fp32",
    "bfloat16": "bf16",
    "float16": "fp16",
    "half": "fp16",
    "w8a8": "int8",
    "nvfp4": "fp4",
    "w4a16": "int4",
    "awq": "int4",
    "gptq": "int4",
}
_KV_BYTES = {"bf16": 2, "fp16": 2, "fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}


def weight_precision(name: str) -> Precision:
    key = _SYNONYMS.get(name.lower(), name.lower())
    if key not in PRECISIONS:
        raise PlanError(f"unknown weight precision {name!r}; use auto, {', '.join(PRECISIONS)}")
    return PRECISIONS[key]


def kv_value_bytes(name: str) -> int:
    key = _SYNONYMS.get(name.lower(), name.lower())
    if key not in _KV_BYTES:
        raise PlanError(f"unknown KV cache precision {name!r}; use auto, {', '.join(_KV_BYTES)}")
    return _KV_BYTES[key]


def declared_precision(quantization: Mapping[str, Any]) -> Precision:
    """Read a `quantization_config`. vLLM serves an unquantised float32 checkpoint in 16 bits."""
    if not quantization:
        return BF16
    groups = quantization.get("config_groups")
    if isinstance(groups, dict) and groups:
        return _group_precision(next(iter(groups.values())))
    method = str(quantization.get("quant_algo") or quantization.get("quant_method")).lower()
    bits = quantization.get("bits") or quantization.get("w_bit")
    if method == "mxfp4":
        return PRECISIONS["mxfp4"]
    if "fp4" in method:
        return PRECISIONS["fp4"]
    if bits == 4 or quantization.get("load_in_4bit") or (bits is None and "awq" in method):
        return PRECISIONS["int4"]
    if "fp8" in method:
        return PRECISIONS["fp8"]
    if bits == 8 or quantization.get("load_in_8bit"):
        return PRECISIONS["w8a16"]
    described = method if bits is None else f"{method} with {bits} bits"
    raise PlanError(f"quantisation {described!r} is not modelled; give --weight-dtype")


def _group_precision(group: Any) -> Precision:
    """One scheme of a compressed-tensors or ModelOpt checkpoint."""
    match group:
        case {"weights": {"num_bits": 8, "type": "float"}, "input_activations": {"num_bits": 8}}:
            return PRECISIONS["fp8"]
        case {"weights": {"num_bits": 8}, "input_activations": {"num_bits": 8}}:
            return PRECISIONS["int8"]
        case {"weights": {"num_bits": 8}}:
            return PRECISIONS["w8a16"]
        case {"weights": {"num_bits": 4, "type": "float"}, "input_activations": {"num_bits": 4}}:
            return PRECISIONS["fp4"]
        case {"weights": {"num_bits": 4}}:
            return PRECISIONS["int4"]
    raise PlanError("the scheme in quantization_config is not modelled; give --weight-dtype")


def declares_fp8_kv(quantization: Mapping[str, Any]) -> bool:
    match quantization.get("kv_cache_scheme") or quantization.get("kv_cache_quant_algo"):
        case "FP8" | {"num_bits": 8}:
            return True
    return False
