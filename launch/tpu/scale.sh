#!/usr/bin/env bash
# Spreads bert-jax scale, with the arguments after --, over the hosts of a slice.
set -euo pipefail
source "$(dirname "$0")/common.sh"
spread scale
