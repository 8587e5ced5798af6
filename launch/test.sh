#!/usr/bin/env bash
# Sets up if need be, then runs pytest with these arguments.
set -euo pipefail
BERT_JAX_EXTRAS=dev,${BERT_JAX_EXTRAS:-} source "$(dirname "$0")/environment.sh"
cd "$checkout"
# Compiling is most of the time, so a second run reuses it.
export BERT_JAX_TEST_CACHE=${BERT_JAX_TEST_CACHE:-$venv/test_cache}
# By default the files with the fewest tests would come last, and those take the longest.
exec python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder "$@"
