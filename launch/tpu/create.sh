#!/usr/bin/env bash
# Queues a request for a slice, and waits until it is there.
set -euo pipefail
source "$(dirname "$0")/common.sh"
create
[[ $dry_run ]] && exit
wait_for_slice
echo "$name is ready. It costs money until you run delete.sh."
