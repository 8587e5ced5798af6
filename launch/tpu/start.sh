#!/usr/bin/env bash
# Starts python -m bert_jax.main in the background on every host, with the arguments after --.
set -euo pipefail
source "$(dirname "$0")/common.sh"
check_root
[[ ! ${HF_TOKEN:-} ]] || check_key
send_token
start_job start
