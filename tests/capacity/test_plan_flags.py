import json
import re

import pytest

from capacity.plan.checkpoint.config import read_model
from capacity.plan.deployment import Deployment, EngineOptions
from capacity.plan.flags import vllm_flags
from capacity.plan.gpus import find_gpu
from capacity.plan.model_sources import load_model
from tests.capacity.model_configs import DENSE, LINEAR_ROPE, SPARSE, WINDOWS, YARN

L4 = find_gpu("l4")


def flags(config, context_tokens=2048, gpu=L4, kv_value_bytes=None, **options):
    model = read_model("m", config, kv_value_bytes=kv_value_bytes)
    return vllm_flags(Deployment(model, gpu, options=EngineOptions(**options)), context_tokens)


def test_memory_utilisation_is_left_to_vllm_unless_it_was_given():
    assert flags(DENSE) == "--max-num-seqs 256 --max-num-batched-tokens 2048"
    assert flags(DENSE, gpu_memory_utilization=0.8).endswith("--gpu-memory-utilization 0.8")


@pytest.mark.parametrize(
    ("config", "longest"),
    [
        (YARN, 32768),
        (LINEAR_ROPE, 65536),
        (LINEAR_ROPE | {"model_type": "gemma3_text"}, 32768),
        (DENSE | {"seq_length": 8192}, 8192),
        (DENSE | {"model_max_length": 50_000}, 50_000),
    ],
)
def test_the_longest_context_is_the_one_that_vllm_derives(config, longest):
    assert read_model("m", config).max_model_len == longest


def test_a_length_that_only_yarn_reaches_comes_with_the_override_that_allows_it():
    override = '{"max_position_embeddings": 100000}'
    assert flags(YARN, max_model_len=100_000).endswith(f"--hf-overrides '{override}'")
    assert f'{{"text_config": {override}}}' in flags({"text_config": YARN}, max_model_len=100_000)
    assert "overrides" not in flags(YARN, max_model_len=32768) + flags(DENSE, max_model_len=100_000)


def test_longrope_needs_the_flag_to_go_past_its_first_length():
    config = DENSE | {
        "rope_scaling": {"type": "longrope"},
        "original_max_position_embeddings": 4096,
    }
    assert "--max-model-len" not in flags(config, 4096)
    assert flags(config, 5000).endswith("--max-model-len 32768")


def test_a_context_that_the_cache_cannot_hold_is_cut_to_half_of_the_cache():
    config = DENSE | {"max_position_embeddings": 10_000_000}
    length = int(re.search(r"--max-model-len (\d+)", flags(config))[1])
    half = Deployment(read_model("m", config), L4).kv_tokens(length) / 2
    assert half - 1024 < length <= half


def test_a_16_bit_cache_is_asked_for_where_the_checkpoint_would_get_fp8():
    config = DENSE | {"quantization_config": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    assert flags(config).endswith("--kv-cache-dtype fp8")
    assert flags(config, kv_value_bytes=2).endswith("--kv-cache-dtype bfloat16")
    assert "dtype" not in flags(DENSE, kv_value_bytes=2)


def test_sparse_glm_has_an_fp8_cache_on_blackwell_unless_told_otherwise(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SPARSE))

    def cache(gpu, dtype="auto"):
        model = load_model(str(tmp_path), kv_cache_dtype=dtype, gpu=find_gpu(gpu))
        return model.kv_value_bytes, model.kv_cache_flag

    assert cache("b200") == (1, "fp8")
    assert cache("b200", "bf16") == (2, "bfloat16")
    assert cache("h200") == cache("rtx-pro-6000") == (2, None)


def test_a_step_holds_the_largest_input_that_cannot_be_cut_into_chunks():
    config = {"text_config": WINDOWS, "vision_config": {"hidden_size": 64, "depth": 2}}
    assert "--max-num-batched-tokens 2496" in flags(config)
    small = Deployment(read_model("m", config), L4, options=EngineOptions(None, 2048))
    assert "2,496 or more" in small.why_not_started(2048)
