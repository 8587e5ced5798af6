#!/usr/bin/env bash
# Deletes a slice and its request. What is under --root stays.
set -euo pipefail
source "$(dirname "$0")/common.sh"
destroy
