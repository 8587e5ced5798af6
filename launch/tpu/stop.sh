#!/usr/bin/env bash
# Has the run save and end. A supervise.sh that watches it ends too.
set -euo pipefail
source "$(dirname "$0")/common.sh"
on_hosts all stop --final
