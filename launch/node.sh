#!/usr/bin/env bash
# One node, with a rank on each of its GPUs:  launch/node.sh grpo model.name=... data.train=...
# RANKS sets their number, and GRACE_S the seconds that they get to save after a signal.
set -euo pipefail

exec torchrun --standalone --nproc-per-node "${RANKS:-gpu}" --shutdown-timeout "${GRACE_S:-300}" \
    -m glassloop train "$@"
