#!/usr/bin/env bash
# Serve a program beside the OpenAI routes, and call both with curl.
#
# usage: examples/serve_with_curl.sh [MODEL [PORT]]
set -euo pipefail
model=${1:-HuggingFaceTB/SmolLM2-360M-Instruct} port=${2:-8000}

forkwright serve "$model" --port "$port" --programs "$(dirname "$0")/extraction.py" &
trap 'kill $! && wait' EXIT

call() { curl --silent --show-error --fail-with-body --write-out '\n' "http://127.0.0.1:$port$1" "${@:2}"; }

call /health --retry 120 --retry-delay 1 --retry-connrefused 2>/dev/null
call /v1/programs/extract --json '{"args": {"text": "Eva Novak wants 3 chess sets sent to Quito."}}'
call /v1/chat/completions --json '{
  "messages": [{"role": "user", "content": "Is the sea salty?"}],
  "structured_outputs": {"choice": ["yes", "no"]}
}'
