#!/usr/bin/env bash
# Copies this checkout to every host of a slice, and installs it there.
set -euo pipefail
source "$(dirname "$0")/common.sh"
check_key
set_up
