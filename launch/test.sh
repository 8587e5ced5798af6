#!/usr/bin/env bash
# Sets up if need be, then runs pytest with these arguments.
set -euo pipefail
BERT_JAX_EXTRAS=dev,${BERT_JAX_EXTRAS:-} source "$(dirname "$0")/environment.sh"
cd "$checkout"
exec python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile "$@"
