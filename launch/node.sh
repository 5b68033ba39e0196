#!/usr/bin/env bash
# One node, with a rank on each of its GPUs:  launch/node.sh grpo model.name=... data.train=...
# RANKS sets their number, and GRACE_S the seconds that they get to save after a signal.
# SERVERS=N gives N of the GPUs to rollout servers: see servers.sh.
set -euo pipefail

source "$(dirname "$0")/servers.sh"
NODES=1 NODE=0 launch --standalone -- "$@"
