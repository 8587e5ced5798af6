#!/usr/bin/env bash
# What runs on each host of a slice, however the slice was made.
#   host.sh setup                        install Python and bert_jax
#   host.sh start ROOT ARGUMENT...       start python -m bert_jax.main in the background
#   host.sh sweep ROOT I/N ARGUMENT...   the same for a share of bert-jax sweep, on this host alone
#   host.sh status | logs | tail | stop
# With --dry-run first, it prints what it would run.
set -euo pipefail
launch=$(cd "$(dirname "$0")" && pwd)
home=$HOME/.bert_jax
export BERT_JAX_VENV=${BERT_JAX_VENV:-$home/venv} BERT_JAX_EXTRAS=${BERT_JAX_EXTRAS-tpu}
dry_run=''
[[ ${1:-} != --dry-run ]] || { dry_run=1 && shift; }

run() {
  if [[ $dry_run ]]; then printf '%q ' "$@" && echo; else "$@"; fi
}

is_running() {
  [[ -e $home/lock ]] && ! flock --nonblock "$home/lock" true
}

# The lock is held for as long as the job lives, and so tells even after a reboot.
in_background() {
  [[ $dry_run ]] && run "$@" && return
  mkdir -p "$home"
  exec 9> "$home/lock"
  if ! flock --nonblock 9; then
    echo "A job is running here already, and was left alone." >&2
    return
  fi
  rm -f "$home/status"
  cd "$launch/.."
  # shellcheck disable=SC2016
  setsid bash -c 'trap "" TERM; "${@:2}" & echo $! > "$1/pid"; wait $!; echo $? > "$1/status"' \
    job "$home" env --default-signal "$@" >> "$home/log" 2>&1 < /dev/null &
}

python=$BERT_JAX_VENV/bin/python
case ${1:-} in
  setup)
    # The images' own Python is too old.
    run python3 -m pip install --quiet --upgrade --target "$home/uv" uv
    run "$home/uv/bin/uv" venv --quiet --allow-existing --python 3.12 "$home/python"
    run env "PYTHON=$home/python/bin/python" bash -e "$launch/environment.sh"
    ;;
  start) in_background env "BERT_JAX_ROOT=$2" "$python" -m bert_jax.main "${@:3}" ;;
  sweep)
    # On a pod, libtpu would wait for the other hosts. These make a host's four chips a slice.
    alone=("TPU_PROCESS_BOUNDS=1,1,1" "TPU_CHIPS_PER_PROCESS_BOUNDS=2,2,1" "TPU_VISIBLE_CHIPS=0,1,2,3")
    [[ $3 != */1 ]] || alone=()
    in_background env "BERT_JAX_ROOT=$2" "${alone[@]}" "$python" -m bert_jax sweep "--shard=$3" "${@:4}"
    ;;
  status)
    if is_running; then
      echo "bert_jax: running"
    elif [[ -s $home/status ]]; then
      echo "bert_jax: exited $(< "$home/status")"
    else
      echo "bert_jax: lost"
    fi
    ;;
  logs) run tail -n 50 -F "$home/log" ;;
  tail) run tail -n 30 "$home/log" ;;
  stop) if is_running; then run kill -TERM "$(< "$home/pid")"; fi ;;
  *) sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&2 && exit 1 ;;
esac
