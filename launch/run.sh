#!/usr/bin/env bash
# Sets up if need be, then runs `python -m bert_jax.main` with these arguments.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
exec python -m bert_jax.main "$@"
