#!/usr/bin/env bash
# Several nodes. Run it on each, with the same arguments and its own NODE, from 0:
#   NODES=2 NODE=0 HEAD=first-host launch/nodes.sh grpo ... run.dir=/shared/runs/mine
# PORT must be free on HEAD, which is node 0. RANKS, GRACE_S and SERVERS are as in node.sh.
set -euo pipefail

source "$(dirname "$0")/servers.sh"
launch --nnodes "${NODES:?the number of nodes}" --node-rank "${NODE:?this node, from 0}" \
    --master-addr "${HEAD:?the host name of node 0}" --master-port "${PORT:-29500}" -- "$@"
