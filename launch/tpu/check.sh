#!/usr/bin/env bash
# Runs bert-jax check on every host, with the options and the arguments after -- of supervise.sh.
# It creates the slice if there is none, sets it up, prints the report, and ends with the check's
# status. It refuses a slice that is in use. The report is all that goes to standard output.
# With --delete, the slice is deleted at the end. The check gets --stall minutes (default: 60, and
# 0 for no limit).
set -euo pipefail
source "$(dirname "$0")/common.sh"
check_root
check_key
pack

# A slice that was never set up has no host.sh.
ask_hosts() {
  over_ssh all "test ! -e bert_jax/launch/host.sh || bash bert_jax/launch/host.sh status"
}

is_busy() {
  grep -qE '^bert_jax: (running|checking)' <<< "$1"
}

run_check() {
  over_ssh all "$(quoted timeout --kill-after=60 "${stall}m" \
    bash bert_jax/launch/host.sh check "$root" ${arguments[@]+"${arguments[@]}"})"
}

if [[ $dry_run ]]; then
  state
  if [[ $type ]]; then echo "# If there is no slice:" && create && echo "# Then:"; fi
  ask_hosts && set_up && run_check
  [[ ! $delete ]] || destroy
  exit
fi
exec 3>&1 1>&2

# The set-up replaces the files of a run, so this comes first.
look
if [[ $now == ACTIVE ]]; then
  statuses=$(ask_hosts) || fail "Not every host answered, so $name may be in use. Try again."
  ! is_busy "$statuses" || fail "A run or a check is in progress on $name, and was left alone. stop.sh ends a run."
elif [[ $now ]]; then
  # A supervise.sh may be waiting for it, to go on with a run.
  fail "$name is $now. Try again when it is ACTIVE, or run delete.sh first."
else
  is_absent || fail "gcloud does not tell the state of $name. Try again."
  create
fi

checking=''
# shellcheck disable=SC2317,SC2329 # The trap calls it.
end() {
  local status=$?
  set +e
  exec 1>&2
  clean_up
  # ssh has no terminal here, so the hosts do not notice that it has gone.
  [[ ! $checking ]] || on_hosts all cancel
  if [[ $delete ]] && is_busy "$(ask_hosts 2> /dev/null)"; then
    echo "$name is in use by now, so it is not deleted."
    delete=''
  fi
  finish "$status"
}
trap end EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 143' TERM

[[ $now == ACTIVE ]] || wait_for_slice
set_up || fail "The hosts could not be set up."
checking=1 status=0
run_check >&3 || status=$?
checking=''
if ((status == 124)); then
  echo "error: The check did not end within $stall minutes. If it is only slow, raise --stall."
elif ((status)) && look && [[ $now == SUSPEND* ]]; then
  echo "error: $name was pre-empted or deleted during the check."
fi
exit "$status"
