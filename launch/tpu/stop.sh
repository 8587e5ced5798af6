#!/usr/bin/env bash
# Has the run save and end.
set -euo pipefail
source "$(dirname "$0")/common.sh"
on_hosts all stop
