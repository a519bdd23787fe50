"""The planner against vLLM's own configuration code, and against models built by transformers."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from capacity.plan.deployment import Deployment, EngineOptions, Layout
from capacity.plan.flags import vllm_flags
from capacity.plan.gpus import find_gpu
from capacity.plan.model_sources import load_model
from tests.capacity.model_configs import DENSE, KINDS, YARN
from tests.contract.real_vllm import RIG, contract

pytestmark = [*contract, pytest.mark.slow]

FP8_KV = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
# Name: the configuration, the layout, the options and --kv-cache-dtype.
CASES = {
    **{name: (config, Layout(tp=2), EngineOptions(), "auto") for name, config in KINDS.items()},
    "stretched": (YARN, Layout(pp=2), EngineOptions(max_model_len=100_000), "auto"),
    "fp8 kv": (DENSE | {"quantization_config": FP8_KV}, Layout(), EngineOptions(), "auto"),
    "16-bit kv": (DENSE | {"quantization_config": FP8_KV}, Layout(), EngineOptions(), "bf16"),
}


@pytest.fixture(scope="module")
def asked(tmp_path_factory):
    """For each case: the deployment, its flags, and what vLLM made of them."""
    folder = tmp_path_factory.mktemp("models")
    planned, questions = [], []
    for index, (config, layout, options, kv_dtype) in enumerate(CASES.values()):
        path = folder / str(index)
        path.mkdir()
        (path / "config.json").write_text(json.dumps(config))
        model = load_model(str(path), kv_cache_dtype=kv_dtype)
        deployment = Deployment(model, find_gpu("l4"), layout, options)
        flags = shlex.split(vllm_flags(deployment, 2048))
        planned.append((deployment, flags))
        questions.append(["--model", str(path), "--skip-tokenizer-init", *flags])
    (folder / "questions").write_text(json.dumps(questions))

    home = subprocess.check_output([RIG / "install.sh"], text=True).strip()
    quiet = ("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE")
    env = os.environ | dict.fromkeys(quiet, "1") | {"VLLM_HOST_IP": "127.0.0.1"}
    env |= {"VLLM_CACHE_ROOT": str(folder), "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "0"}
    script = Path(__file__).with_name("ask_vllm.py")
    command = [f"{home}/venv/bin/python", "-P", script, "questions", "answers"]
    subprocess.run(command, cwd=folder, env=env, check=True)
    answers = json.loads((folder / "answers").read_text())
    return {name: (*plan, said) for name, plan, said in zip(CASES, planned, answers, strict=True)}


@pytest.mark.parametrize("name", CASES)
def test_vllm_accepts_the_flags_and_sizes_the_model_as_planned(asked, name):
    deployment, flags, said = asked[name]
    model = deployment.model
    assert "error" not in said
    if "--max-model-len" not in flags:
        assert said["max_model_len"] == model.max_model_len
    assert said["kv_cache_dtype"].startswith("fp8") == (model.kv_value_bytes == 1)
    assert said["gpu_memory_utilization"] is None
    states = [state.bytes_on_gpu(deployment.layout.tp) for state in model.states]
    assert said["state_bytes"] == max(states, default=0)
    assert said["parameters"] == pytest.approx(model.parameters, rel=0.005)
