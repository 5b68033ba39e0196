#!/usr/bin/env bash
# Several nodes. Run it on each, with the same arguments and its own NODE, from 0:
#   NODES=2 NODE=0 HEAD=first-host launch/nodes.sh grpo ... run.dir=/shared/runs/mine
# PORT must be free on HEAD, which is node 0. RANKS and GRACE_S are as in node.sh.
set -euo pipefail

exec torchrun --nnodes "${NODES:?the number of nodes}" --node-rank "${NODE:?this node, from 0}" \
    --master-addr "${HEAD:?the host name of node 0}" --master-port "${PORT:-29500}" \
    --nproc-per-node "${RANKS:-gpu}" --shutdown-timeout "${GRACE_S:-300}" \
    -m glassloop train "$@"
