#!/usr/bin/env bash
# What runs on each host of a slice, however the slice was made.
#   host.sh setup                        install Python and bert_jax
#   host.sh check ROOT ARGUMENT...       run bert-jax check in the foreground, unless a job is running
#   host.sh cancel                       end a check
#   host.sh start ROOT ARGUMENT...       start python -m bert_jax.main in the background
#   host.sh restart ROOT ARGUMENT...     the same, unless stop --final came after the last start
#   host.sh sweep ROOT I/N ARGUMENT...   the same for a share of bert-jax sweep, on this host alone
#   host.sh scale ROOT I/N ARGUMENT...   the same for bert-jax scale
#   host.sh stop [--final]               have the job save and end; --final ends supervise.sh too
#   host.sh kill                         end a job that hangs, without saving
#   host.sh status | logs | tail
# With the same UV_EXCLUDE_NEWER=TIME, setup installs the same versions on any host and any day.
# With --dry-run first, it prints what it would run.
set -euo pipefail
launch=$(cd "$(dirname "$0")" && pwd)
home=$HOME/.bert_jax
export BERT_JAX_VENV=${BERT_JAX_VENV:-$home/venv} BERT_JAX_EXTRAS=${BERT_JAX_EXTRAS-tpu}
python=$BERT_JAX_VENV/bin/python
# The scripts in tpu/ put the user's token there. Only its path goes into the job's environment.
if [[ -s $HOME/.bert_jax_hf_token ]]; then export HF_TOKEN_PATH=$HOME/.bert_jax_hf_token; fi
dry_run=''
[[ ${1:-} != --dry-run ]] || { dry_run=1 && shift; }

run() {
  if [[ $dry_run ]]; then printf '%q ' "$@" && echo; else "$@"; fi
}

fail() {
  echo "error: $*" >&2
  exit 1
}

is_held() {
  [[ -e $1 ]] && ! flock --shared --nonblock "$1" true
}

is_running() {
  is_held "$home/lock"
}

# A check has files of its own, or supervise.sh would take its end for that of the run.
is_checking() {
  is_held "$home/check_lock"
}

# No check can begin for as long as descriptor 8 then stays open.
wait_for_check() {
  [[ ! $dry_run ]] || return 0
  mkdir -p "$home"
  if is_checking; then echo "Waiting for the check that is running here." >&2; fi
  exec 8> "$home/check_lock"
  flock --shared 8
}

check() {
  [[ $dry_run ]] && run "$@" && return
  [[ -x $python ]] || fail "bert_jax is not installed here. Run host.sh setup."
  mkdir -p "$home"
  exec 8> "$home/check_lock"
  flock --wait 0.5 8 || fail "A check, a set-up or a start is in progress here."
  ! is_running || fail "A job is running here, and was left alone. A check needs the chips to itself."
  echo $$ > "$home/check_pid"
  cd "$launch/.."
  exec "$@"
}

cancel() {
  local signal
  for signal in TERM KILL; do
    is_checking || return 0
    run kill "-$signal" "$(< "$home/check_pid")" || true
    run flock --shared --wait 30 "$home/check_lock" true || true
  done
}

send() {
  # The job may end at any moment, which is no failure of this command.
  if is_running; then run kill "-$1" "$(< "$home/pid")" || ! is_running; fi
}

# The lock is held for as long as the job lives, and so tells even after a reboot.
in_background() {
  [[ $dry_run ]] && run "$@" && return
  wait_for_check
  exec 9> "$home/lock"
  # gcloud repeats a command whose connection broke. A look at the status holds the lock briefly.
  if ! flock --wait 0.5 9; then
    echo "A job is running here already, and was left alone." >&2
    return
  fi
  rm -f "$home/status" "$home/pid"
  [[ $verb == restart ]] || rm -f "$home/final"
  # The log also has the earlier jobs' lines.
  touch "$home/log"
  stat --format=%s "$home/log" > "$home/offset"
  cd "$launch/.."
  # setsid does not leave the ssh login's systemd scope, to all of which a shutdown sends TERM and
  # then HUP. The wrapper ignores both, and the job the second, so that it gets to save.
  # shellcheck disable=SC2016
  setsid bash -c 'trap "" TERM HUP; "${@:2}" & echo $! > "$1/pid"; wait $!; echo $? > "$1/status"' \
    job "$home" env --default-signal --ignore-signal=HUP "$@" >> "$home/log" 2>&1 < /dev/null 8>&- &
}

# How long the job has written nothing, and the last step in its lines, which only one host logs.
progress() {
  local step written
  [[ -s $home/offset ]] && written=$(stat --format=%Y "$home/log" 2> /dev/null) || return 0
  step=$(tail -c "+$(($(< "$home/offset") + 1))" "$home/log" | sed -n 's|^step \([0-9]\+\)/.*|\1|p' | tail -n 1)
  echo "bert_jax: quiet for $(($(date +%s) - written)) s at step ${step:-0}"
}

make_venv() {
  local uv
  if ! uv=$(command -v uv); then
    uv=$home/uv/bin/uv
    # With --target, pip also installs where the system manages its packages (PEP 668).
    run python3 -m pip install --quiet --upgrade --target "$home/uv" uv ||
      fail "uv could not be installed. This host needs PyPI, and python3-pip or uv."
  fi
  # Ubuntu 22.04's Python is too old, and that of 24.04 cannot put pip in a venv by itself. Each
  # release of uv has a fixed list of Pythons, so this uv hands over to that of UV_EXCLUDE_NEWER.
  run "$uv" tool run --quiet --isolated uv venv --quiet --seed --allow-existing --python 3.12 "$BERT_JAX_VENV"
  # environment.sh would have pip fetch the newest.
  run "$uv" pip install --quiet --python "$python" uv
}

set_up() {
  wait_for_check
  if is_running; then
    echo "A job is running here, so its packages were left as they are." >&2
    return
  fi
  [[ -e $BERT_JAX_VENV/installed ]] || make_venv
  run env "PYTHON=$python" bash -e "$launch/environment.sh"
}

verb=${1:-}
case $verb in
  setup) set_up ;;
  cancel) cancel ;;
  check | start | restart)
    (($# > 1)) || fail "$verb needs the root, a folder that all the hosts share."
    if [[ $verb == restart && -e $home/final ]]; then exit; fi
    # A cache that all the hosts share outlives the slice, so a pre-emption costs no compilation.
    cache=JAX_COMPILATION_CACHE_DIR=${JAX_COMPILATION_CACHE_DIR:-${2%/}/compilation_cache}
    if [[ $verb == check ]]; then
      check env "BERT_JAX_ROOT=$2" "$cache" "$python" -m bert_jax check "${@:3}"
    else
      in_background env "BERT_JAX_ROOT=$2" "$cache" "$python" -m bert_jax.main "${@:3}"
    fi
    ;;
  sweep | scale)
    # On a pod, libtpu would wait for the other hosts. These make a host's four chips a slice.
    alone=("TPU_PROCESS_BOUNDS=1,1,1" "TPU_CHIPS_PER_PROCESS_BOUNDS=2,2,1" "TPU_VISIBLE_CHIPS=0,1,2,3")
    [[ $3 != */1 ]] || alone=()
    in_background env "BERT_JAX_ROOT=$2" "${alone[@]}" "$python" -m bert_jax "$1" "--shard=$3" "${@:4}"
    ;;
  status)
    if is_running; then
      echo "bert_jax: running"
      progress
    elif [[ -s $home/status ]]; then
      echo "bert_jax: exited $(< "$home/status")"
    else
      echo "bert_jax: lost"
    fi
    if is_checking; then echo "bert_jax: checking"; fi
    [[ ! -e $home/final ]] || echo "bert_jax: asked to stop"
    ;;
  logs) run tail -n 50 -F "$home/log" ;;
  # All the hosts print at once, so each line says where it is from.
  tail) run tail -n 30 "$home/log" | sed "s/^/$HOSTNAME: /" ;;
  stop)
    if [[ ${2:-} == --final ]]; then run mkdir -p "$home" && run touch "$home/final"; fi
    send TERM
    ;;
  kill) send KILL ;;
  *) sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&2 && exit 1 ;;
esac
