#!/usr/bin/env bash
# Sees a run through: creates the slice, sets it up, starts main with the arguments after --, and
# does so again after each pre-emption. It gives up after three failures in a row.
# With --delete, the slice is deleted at the end. --interval is the seconds between looks.
set -euo pipefail
source "$(dirname "$0")/common.sh"
check_type
check_root

if [[ $dry_run ]]; then
  state && create && set_up && start && on_hosts all status
  echo "# After a pre-emption, this and then all of the above:"
  destroy
  exit
fi

finish() {
  if [[ $delete ]]; then destroy; else echo "$name costs money until you run delete.sh."; fi
  exit "$1"
}

failures=0 started='' healthy=0
failed() {
  echo "$(date): $1" >&2
  healthy=0
  ((++failures < 3)) || {
    on_hosts all tail >&2 || true
    echo "error: giving up. Above is the end of each host's log." >&2
    finish 1
  }
}

watch() {
  local statuses
  # A host that does not answer may be going down. The slice's state will tell.
  statuses=$(on_hosts all status) && statuses=$(grep '^bert_jax: ' <<< "$statuses") || return 0
  if grep -q running <<< "$statuses"; then
    ((++healthy < 60)) || failures=0
  elif ! grep -qv 'exited 0$' <<< "$statuses"; then
    echo "The run has finished."
    finish 0
  else
    started=''
    # 143 is a stop on SIGTERM, and "lost" a reboot.
    grep -qE 'exited 143$|lost$' <<< "$statuses" || failed "The run failed: $(sort -u <<< "$statuses")"
  fi
}

while true; do
  case $(state 2> /dev/null) in
    ACTIVE)
      if [[ $started ]]; then
        watch
      elif set_up && start; then
        started=1
      else
        failed "The hosts could not be set up."
      fi
      ;;
    SUSPENDED)
      echo "$(date): $name was pre-empted." >&2
      started='' failures=0
      destroy || true
      ;;
    FAILED)
      failed "The request failed."
      started=''
      destroy || true
      ;;
    # There is no request, or no network. Only the first lets a new one be made.
    '') if create; then started=''; elif [[ ! $started ]]; then failed "No request was made."; fi ;;
  esac
  sleep "$interval"
done
