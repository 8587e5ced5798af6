#!/usr/bin/env bash
# Sets up if need be, then runs pytest with these arguments.
set -euo pipefail
BERT_JAX_EXTRAS=dev,${BERT_JAX_EXTRAS:-} source "$(dirname "$0")/environment.sh"
cd "$checkout"
# By default the files with the fewest tests would come last, and those take the longest.
exec python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder "$@"
