#!/usr/bin/env bash
# Queues a request for a slice, and waits until it is there.
set -euo pipefail
source "$(dirname "$0")/common.sh"
create
[[ $dry_run ]] && exit
while look; [[ $now != ACTIVE ]]; do
  case $now in
    FAILED | SUSPENDING | SUSPENDED) fail "The request is $now${why:+ ($why)}. Run delete.sh, and try again." ;;
    '') if is_absent; then fail "The request was deleted."; fi ;;
  esac
  echo "$name is ${now:-not answering}." >&2
  sleep "$interval"
done
echo "$name is ready. It costs money until you run delete.sh."
