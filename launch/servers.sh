# The other scripts source this. With SERVERS=N, `launch` gives a node's last GPUs to N rollout
# servers and the rest to the trainer. It stops the servers once the trainer has ended.
#   SERVER_GPUS   the GPUs of each server (default: 1)
#   SERVER_PORT   the first server's port; the others count up from it (default: 8100)
#   SERVER_ARGS   further arguments for vLLM
#   SERVER_LOGS   the folder for their output (default: a new temporary one)
#   SERVER_WAIT_S the seconds that they get to start (default: 1800)
#   SERVER_HOSTS  with several nodes, their names in order; each node's servers listen on its name

# launch TORCHRUN_ARGUMENTS... -- TRAIN_ARGUMENTS...
launch() {
    local torchrun=(torchrun)
    while [[ $1 != -- ]]; do torchrun+=("$1"); shift; done
    shift
    # Under nohup the run is meant to go on, but torchrun would catch the hang-up and stop it.
    [[ -z $(trap -p HUP) ]] || torchrun+=(--signals-to-handle SIGTERM,SIGINT,SIGQUIT)
    torchrun+=(--shutdown-timeout "${GRACE_S:-300}" --nproc-per-node)
    [[ ${SERVERS:-0} != 0 ]] || exec "${torchrun[@]}" "${RANKS:-gpu}" -m glassloop train "$@"
    [[ $SERVERS${SERVER_GPUS:-1} =~ ^[0-9]+$ ]] || fail "SERVERS and SERVER_GPUS must be numbers."

    local plan hosts gpus
    plan="$(python -m glassloop.scripts._launch "$@")"
    { read -r model; read -r dtype; read -r trust; read -ra gpus || true; } <<<"$plan"
    read -ra hosts <<<"${SERVER_HOSTS:-127.0.0.1}"
    ((${#hosts[@]} == ${NODES:-1})) || fail "Set SERVER_HOSTS to the names of the $NODES nodes."
    local each="${SERVER_GPUS:-1}" port="${SERVER_PORT:-8100}"
    local kept=$((${#gpus[@]} - SERVERS * each))
    ((${#gpus[@]} == 0 || kept > 0)) || fail "The servers leave the trainer none of the ${#gpus[@]} GPUs."
    if ((${#gpus[@]} == 0)); then # On a CPU, threads that share a core are several times slower.
        local threads=$(($(nproc) / (SERVERS * each + ${RANKS:-1})))
        export OMP_NUM_THREADS="${OMP_NUM_THREADS:-$((threads > 1 ? threads : 1))}"
    fi

    local logs="${SERVER_LOGS:-$(mktemp -d -t glassloop-servers.XXXXXX)}" number host urls=()
    mkdir -p "$logs"
    echo "Starting $SERVERS rollout server(s). Their output is in $logs."
    servers=()
    trap 'kill "${servers[@]}" 2>/dev/null || true; wait' EXIT
    trap 'exit 129' HUP
    trap 'exit 130' INT
    trap 'exit 143' TERM
    for ((number = 0; number < SERVERS; number++)); do
        ! answer "http://${hosts[${NODE:-0}]}:$((port + number))" >/dev/null ||
            fail "A server already uses port $((port + number)). Stop it, or set SERVER_PORT."
        # In a session of its own, a server outlasts the Ctrl-C or hang-up that saves the run.
        CUDA_VISIBLE_DEVICES="$(joined "${gpus[@]:kept + number * each:each}")" setsid \
            python -m glassloop serve "$model" --rollout --dtype "$dtype" \
            --host "${hosts[${NODE:-0}]}" --port $((port + number)) \
            --vllm="--tensor-parallel-size $each $trust ${SERVER_ARGS:-}" \
            >>"$logs/node${NODE:-0}_server$number.log" 2>&1 &
        servers+=($!)
        for host in "${hosts[@]}"; do urls+=("http://$host:$((port + number))"); done
    done
    # The trainer reaches the servers directly, so that no proxy sees their key.
    export no_proxy="$(joined "${hosts[@]}"),${no_proxy:-${NO_PROXY:-}}"
    local silent
    until silent="$(answer "${urls[@]}")"; do
        ((SECONDS < ${SERVER_WAIT_S:-1800})) || fail "The server $silent does not answer."
        for number in "${!servers[@]}"; do
            kill -0 "${servers[number]}" 2>/dev/null && continue
            tail -n 20 "$logs/node${NODE:-0}_server$number.log" >&2
            fail "Rollout server $number did not start."
        done
        sleep 1
    done

    ((${#gpus[@]} == 0)) || export CUDA_VISIBLE_DEVICES="$(joined "${gpus[@]:0:kept}")"
    setsid "${torchrun[@]}" "${RANKS:-$((kept > 0 ? kept : 1))}" -m glassloop train "$@" \
        "rollout.servers=[$(joined "${urls[@]}")]" &
    local trainer=$! status=0
    # Only the first signal is passed on, since a few more would end torchrun before the save.
    trap 'trap "" INT TERM HUP; kill $trainer 2>/dev/null || true' INT TERM HUP
    # A signal ends `wait` early, while the trainer is still saving.
    while kill -0 $trainer 2>/dev/null; do wait $trainer || true; done
    wait $trainer || status=$?
    exit $status
}

# Fails, and prints the URL, if one of these servers does not answer.
answer() {
    python - "$@" <<'PYTHON'
import sys, urllib.request
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
for url in sys.argv[1:]:
    try:
        direct.open(url + "/health", timeout=5)
    except OSError:
        print(url)
        sys.exit(1)
PYTHON
}

joined() { local IFS=,; echo "$*"; }

fail() { echo "glassloop: error: $1" >&2; exit 2; }
