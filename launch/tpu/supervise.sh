#!/usr/bin/env bash
# Sees a run through: creates the slice, sets it up, starts main with the arguments after --, and
# does so again after each pre-emption, with the checkout and the packages as they were at the start.
# It ends with 0 when the run has finished, 3 when the run has diverged, 143 after stop.sh, and 1
# after three failures or stalls in a row, or when someone deletes the slice.
# A run has stalled, and is restarted, when no host has logged for --stall minutes (default: 60, and
# 0 for never), or three times as long before the first step is logged.
# With --delete, the slice is deleted at the end. --interval is the seconds between looks.
set -euo pipefail
source "$(dirname "$0")/common.sh"
check_type
check_root
check_key
pack

if [[ $dry_run ]]; then
  state && create && set_up && start_job start && on_hosts all status
  echo "# After a pre-emption, this and then all of the above:"
  destroy
  exit
fi

[[ ! $cut_off ]] ||
  echo "If you start this script again for this run, --packages=$packages keeps its versions." >&2

# `verdict` is the status to end with, once a host has said that the run must not start again.
# `uneven` counts the looks at which the job should have ended on all hosts, and had not.
# `unready` counts the set-ups in a row that found the hosts going down, or not yet up.
failures=0 healthy=0 uneven=0 unready=0 requested='' started='' verdict=''
# `stalled` is set while a stalled job is being ended. `stalls` counts those since the last that
# came at a later step than any before it, which was `furthest`.
stalled='' stalls=0 furthest=0
# The first start forgets a stop.sh from before this script. No later one may.
verb=start

give_up() {
  on_hosts all tail >&2 || true
  echo "error: $2 Above is the end of each host's log." >&2
  finish "$1"
}

failed() {
  echo "$(date): $1" >&2
  healthy=0
  ((++failures < 3)) || give_up 1 "giving up."
}

obey_verdict() {
  case $verdict in
    3) give_up 3 "The run has diverged, and would again. Its log gives the command to go on." ;;
    143) echo "The run was stopped with stop.sh." && finish 143 ;;
  esac
}

# has_stalled STATUSES: also sets `step`. The hosts' own clocks tell, since this machine may sleep.
has_stalled() {
  local seconds at quiet=''
  step=0
  while read -r _ _ _ seconds _ _ _ at; do
    [[ $seconds$at =~ ^[0-9]+$ ]] || return 1
    if [[ ! $quiet ]] || ((seconds < quiet)); then quiet=$seconds; fi
    if ((at > step)); then step=$at; fi
  done <<< "$(grep '^bert_jax: quiet for ' <<< "$1")"
  # Before the first step come the preparation of records and the compilation, in silence.
  ((stall > 0 && quiet >= stall * 60 * (step > 0 ? 1 : 3)))
}

count_stall() {
  stalled=''
  if ((step > furthest)); then furthest=$step stalls=0; fi
  ((++stalls < 3)) ||
    give_up 1 "The run has stalled three times, and got no further. If it is only slow, raise --stall."
}

watch() {
  local statuses silent=''
  # gcloud fails if any host does not answer, and still prints what the others said.
  statuses=$(on_hosts all status) || silent=1
  statuses=$(grep '^bert_jax: ' <<< "$statuses") || return 0
  if grep -q 'asked to stop$' <<< "$statuses"; then verdict=${verdict:-143}; fi
  if grep -q 'exited 3$' <<< "$statuses"; then verdict=3; fi

  if [[ ! $stalled ]] && ! grep -qE 'exited|lost' <<< "$statuses"; then
    uneven=0
    ((++healthy < 60)) || failures=0
    # A host that did not answer may be the one that logs.
    if [[ ! $silent ]] && has_stalled "$statuses"; then
      echo "$(date): The run has stalled, so it is asked to save and end." >&2
      stalled=1
      on_hosts all stop || true
    fi
    return
  fi
  # The other hosts get time to save and end. One that hangs would be billed for ever.
  if [[ $silent ]] || grep -q running <<< "$statuses"; then
    ((++uneven >= 10)) || return 0
    echo "$(date): The job has not ended on every host, so it is killed." >&2
    on_hosts all kill || true
  elif ! grep -qvE 'exited 0$|asked to stop$|checking$' <<< "$statuses"; then
    echo "The run has finished."
    finish 0
  fi
  obey_verdict
  started='' uneven=0
  if [[ $stalled ]]; then
    count_stall
    return
  fi
  # 143 and 129 are stops on the SIGTERM and SIGHUP of a shutdown, and "lost" is a reboot.
  grep -qE 'exited (143|129)$|lost$' <<< "$statuses" || failed "The run failed: $(sort -u <<< "$statuses")"
}

begin() {
  if set_up && start_job "$verb"; then
    started=1 unready=0 verb=restart
    return
  fi
  # A request reads ACTIVE for a while after its hosts were pre-empted. Hosts that never come back
  # under such a request must still end the script.
  local node
  node=$(tpus tpu-vm describe "$name" '--format=value(state)' 2> /dev/null) || true
  if [[ $node != READY ]] && ((++unready <= 30)); then
    echo "$(date): The hosts are ${node:-not answering}, so the set-up will be tried again." >&2
  else
    failed "The hosts could not be set up."
  fi
}

discard_request() {
  started='' requested='' stalled='' uneven=0 unready=0
  destroy || true
}

while true; do
  look
  case $now in
    ACTIVE)
      requested=1
      if [[ $started ]]; then watch; else begin; fi
      ;;
    SUSPENDED)
      [[ ! $requested || $why != USER* ]] || fail "Someone has deleted $name. Run delete.sh if its request is left."
      obey_verdict
      echo "$(date): $name was pre-empted." >&2
      failures=0
      discard_request
      ;;
    FAILED)
      failed "The request failed${why:+: $why}"
      discard_request
      ;;
    SUSPENDING | DELETING) ;;
    '')
      if [[ ! $requested ]]; then
        if create; then requested=1 verb=restart; else failed "No request was made."; fi
      elif is_absent; then
        fail "Someone has deleted $name, so it is not requested again."
      fi
      ;;
    # CREATING, ACCEPTED, WAITING_FOR_RESOURCES or PROVISIONING.
    *) requested=1 ;;
  esac
  sleep "$interval"
done
