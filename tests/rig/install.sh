#!/usr/bin/env bash
# Installs the official vLLM wheel without its CUDA dependencies, torch, the no-GPU worker and a
# tokenizer (no weights), and prints where. Does nothing if that is already up to date.
# Needs Linux and Python 3.11. WEIR_RIG_DIR chooses the place.
set -euo pipefail
rig=$(cd "$(dirname "$0")" && pwd)
home=${WEIR_RIG_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/weir/rig}
worker=("$rig"/nogpu/*.py "$rig/../../capacity/replica/lengths.py")
mkdir -p "$home" && cd "$home"
exec 9> lock && flock 9

uv_install() { venv/bin/uv pip install -q --python venv/bin/python "$@"; }

install_vllm() {
  echo "Installing vLLM without a GPU into $PWD (about 2 GB)"
  rm -rf venv wheels worker.stamp
  "$(command -v python3.11 || command -v python3)" -m venv venv
  pip=(venv/bin/python -m pip -q --disable-pip-version-check)
  "${pip[@]}" install uv
  uv_install --no-deps vllm==0.35.0
  # Through pip, which prefers a CPU build of torch where one is configured.
  "${pip[@]}" download --no-deps --dest wheels torch==2.13.0
  printf 'torch @ file://%s\ntriton; sys_platform == "never"\n' "$PWD"/wheels/torch-*.whl > overrides.txt
  # The wheel lists its common requirements first; the CUDA-only ones start at numba.
  sed -n 's/^Requires-Dist: //p' venv/lib/python*/site-packages/vllm-[0-9]*.dist-info/METADATA |
    sed '/^numba/,$d' > common.txt
  uv_install --override overrides.txt -r common.txt torch
  rm -r wheels
  HF_HUB_DISABLE_TELEMETRY=1 venv/bin/hf download HuggingFaceTB/SmolLM2-135M-Instruct \
    config.json generation_config.json tokenizer.json tokenizer_config.json \
    special_tokens_map.json --local-dir model > /dev/null
}

install_worker() {
  rm -rf worker && mkdir -p worker/nogpu
  cp "$rig/pyproject.toml" worker && cp "${worker[@]}" worker/nogpu
  uv_install --reinstall ./worker
}

# when_changed NAME FILES...: runs install_NAME unless it last succeeded with these same files.
when_changed() {
  local stamp
  stamp=$(cat "${@:2}" | cksum)
  [[ -f $1.stamp && $(< "$1.stamp") == "$stamp" ]] && return
  rm -f "$1.stamp"
  "install_$1" >&2
  echo "$stamp" > "$1.stamp"
}

when_changed vllm "$rig/install.sh"
when_changed worker "$rig/pyproject.toml" "${worker[@]}"
pwd
