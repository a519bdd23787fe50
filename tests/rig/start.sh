#!/usr/bin/env bash
# start.sh PORT [vllm serve flags...]: one replica of the model "smol" on loopback, in the foreground.
# NOGPU_KV_BLOCKS (of 16 tokens) and NOGPU_SLOWDOWN size the modelled GPU.
# Never pass --data-parallel-size: start-up hangs and vLLM listens on all interfaces.
set -euo pipefail
exec "$(dirname "$0")/vllm.sh" serve model --served-model-name smol \
  --host 127.0.0.1 --port "${1:?port}" --enforce-eager --block-size 16 \
  --max-num-seqs 256 --max-num-batched-tokens 2048 --max-model-len 65536 "${@:2}"
