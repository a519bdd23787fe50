#!/usr/bin/env bash
# vllm.sh ARGS...: the rig's `vllm` command, offline and with no usage statistics.
# It runs in the rig's directory, where `model` is the tokenizer: vllm.sh bench serve --tokenizer model
set -euo pipefail
home=$("$(dirname "$0")/install.sh")
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_OFFLINE=1
export VLLM_HOST_IP=127.0.0.1 VLLM_CACHE_ROOT=$home/cache VLLM_CONFIG_ROOT=$home/config
export VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 OMP_NUM_THREADS=1
export VLLM_WORKER_MULTIPROC_METHOD=fork  # safe without CUDA; saves importing everything twice
unset PYTHONDONTWRITEBYTECODE             # later starts are much faster with .pyc files
cd "$home"
exec venv/bin/vllm "$@"
