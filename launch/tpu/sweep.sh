#!/usr/bin/env bash
# Spreads bert-jax sweep, with the arguments after --, over the hosts of a slice.
set -euo pipefail
source "$(dirname "$0")/common.sh"
spread sweep
