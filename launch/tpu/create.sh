#!/usr/bin/env bash
# Queues a request for a slice, and waits until it is there.
set -euo pipefail
source "$(dirname "$0")/common.sh"
create
[[ $dry_run ]] && exit
while now=$(state); [[ $now != ACTIVE ]]; do
  [[ $now != FAILED && $now != SUSPENDED ]] || fail "The request is $now. Run delete.sh, and try again."
  echo "$name is ${now:-not answering}." >&2
  sleep "$interval"
done
echo "$name is ready. It costs money until you run delete.sh."
