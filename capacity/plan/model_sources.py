"""Finds a model's configuration: in a file, among the presets or on the Hugging Face Hub."""

import contextlib
import difflib
import json
import re
import tomllib
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from capacity.plan.checkpoint.config import read_model
from capacity.plan.errors import PlanError
from capacity.plan.gpus import Gpu
from capacity.plan.model.precision import kv_value_bytes, weight_precision
from capacity.plan.model.structure import Model

_MAX_CONFIG_BYTES = 16 * 2**20  # lists of quantised modules reach a few megabytes
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# The parts of a model's name that say nothing of its shape.
_NAME_NOISE = re.compile(r"^meta-|-(instruct|chat|it|base)\b|-v0\.[13]$|-2503$")
# NVIDIA's ModelOpt declares quantisation, of the KV cache too, in a file of its own.
_MODELOPT_FILE = "hf_quant_config.json"
# Where that file cannot be fetched, the name still tells the weights' precision.
_QUANTISED_NAME = re.compile(r"-(fp8|nvfp4|fp4)\b", re.IGNORECASE)


def load_model(
    source: str, weight_dtype: str = "auto", kv_cache_dtype: str = "auto", gpu: Gpu | None = None
) -> Model:
    """`source` is a config.json or its folder, a preset, or a Hugging Face id."""
    precision = None if weight_dtype == "auto" else weight_precision(weight_dtype)
    value_bytes = None if kv_cache_dtype == "auto" else kv_value_bytes(kv_cache_dtype)
    config = _find_config(source)
    try:
        return read_model(source, config, precision, value_bytes, gpu is not None and gpu.is_sm100)
    except PlanError as error:
        raise PlanError(f"{source}: {error}") from None


@cache
def presets() -> dict[str, dict[str, Any]]:
    text = resources.files("capacity.plan").joinpath("presets.toml").read_text("utf-8")
    return {
        name: config
        for first_name, config in tomllib.loads(text).items()
        for name in (first_name, *config.get("same_shape", ()))
    }


def _find_config(source: str) -> dict[str, Any]:
    path = Path(source).expanduser()
    try:
        if path.is_dir():
            return _read_checkpoint(path / "config.json")
        if path.exists() or path.suffix == ".json" or source.startswith(("/", ".", "~")):
            return _read_checkpoint(path)
    except OSError as error:
        raise PlanError(f"cannot read {error.filename}: {error.strerror}") from None

    is_hub_id = _HUB_ID.fullmatch(source) is not None
    # Presets answer for their Hugging Face ids too: many of those repositories are gated.
    name = _NAME_NOISE.sub("", (path.name if is_hub_id else source).lower())
    if name in presets():
        return presets()[name]
    if is_hub_id:
        return _download_checkpoint(source)
    close = difflib.get_close_matches(name, presets(), n=3)
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    raise PlanError(
        f"{source!r} is not a preset, a file or a Hugging Face id (owner/name).{hint} "
        "`weir plan --list` shows the presets."
    )


def _read_checkpoint(path: Path) -> dict[str, Any]:
    config = _read_json(path)
    beside = path.with_name(_MODELOPT_FILE)
    if not config.get("quantization_config") and beside.is_file():
        declared = _read_json(beside)  # newer files have the fields at the top
        config["quantization_config"] = declared.get("quantization", declared)
    return config


def _read_json(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(_MAX_CONFIG_BYTES + 1)
    if len(content) > _MAX_CONFIG_BYTES:
        raise PlanError(f"{path} is too large to be a config.json")
    try:
        config = json.loads(content)  # given bytes, it detects UTF-16 and byte-order marks
    except (ValueError, RecursionError) as error:
        raise PlanError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise PlanError(f"{path} must hold a JSON object, as a model's config.json does")
    return config


def _download_checkpoint(repo_id: str) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download  # slow to import, and only needed here

    try:
        path = Path(hf_hub_download(repo_id, "config.json"))
    except Exception as error:  # its errors share no base class across versions
        cause = str(error).strip().partition("\n")[0]
        raise PlanError(
            f"cannot fetch config.json of {repo_id} from Hugging Face: {cause} "
            "Check the id, set HF_TOKEN if the model is gated, or give the file's path."
        ) from None
    if not _read_json(path).get("quantization_config"):
        with contextlib.suppress(Exception):  # most checkpoints have no such file
            hf_hub_download(repo_id, _MODELOPT_FILE)  # it lands beside config.json
    config = _read_checkpoint(path)
    if not config.get("quantization_config") and (suffix := _QUANTISED_NAME.search(repo_id)):
        config["quantization_config"] = {"quant_method": suffix[1]}
    return config
