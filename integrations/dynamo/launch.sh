#!/usr/bin/env bash
# Dynamo's frontend and mstar's workers on this machine, until Ctrl-C.
#   launch.sh aggregated|kv-routed|disaggregated|encode MODEL [worker flags]
# PORT is the frontend's (8000). GPUS gives the workers theirs, as in "0 1".
set -euo pipefail

usage='usage: launch.sh aggregated|kv-routed|disaggregated|encode MODEL [worker flags]'
layout=${1:?$usage}
: "${2:?$usage}"
shift
router=round-robin
case $layout in
  aggregated) workers=("") ;;
  kv-routed) workers=(--publish-events --publish-events) router=kv ;;
  disaggregated) workers=("--role prefill" "--role decode") ;;
  encode) workers=("--role encode" --use-encoder) ;;
  *) echo "$usage" >&2; exit 2 ;;
esac
read -r -a gpus <<<"${GPUS:-}"
port=${PORT:-8000}

DYN_FILE_KV=$(mktemp -d)
export DYN_FILE_KV DYN_DISCOVERY_BACKEND=file DYN_REQUEST_PLANE=tcp DYN_EVENT_PLANE=zmq
export DYN_{TCP_RPC,TCP_RESPONSE_STREAM,EVENT_PLANE,SYSTEM}_HOST=127.0.0.1
export DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS=200 DYN_LOG=${DYN_LOG:-warn}

started=()
trap 'kill "${started[@]}" 2>/dev/null || true; wait; rm -r "$DYN_FILE_KV"' EXIT
trap 'exit 0' INT TERM

python3 -m dynamo.frontend --http-host 127.0.0.1 --http-port "$port" \
  --router-mode "$router" --migration-limit 2 &
started+=($!)
for index in "${!workers[@]}"; do
  read -r -a flags <<<"${workers[index]} ${gpus[index]:+--gpus ${gpus[index]}}"
  DYN_SYSTEM_PORT=$((port + 1 + index)) python3 -m mstar.integrations.dynamo "$@" "${flags[@]}" &
  started+=($!)
done
wait -n
