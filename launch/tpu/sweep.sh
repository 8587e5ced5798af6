#!/usr/bin/env bash
# Spreads bert-jax sweep, with the arguments after --, over the hosts of a slice.
set -euo pipefail
source "$(dirname "$0")/common.sh"
check_root
count=(tpu-vm describe "$name" '--format=value(networkEndpoints.len())')
if [[ $dry_run ]]; then
  tpus "${count[@]}"
  echo "# With two hosts, say:"
  hosts=2
else
  hosts=$(tpus "${count[@]}")
fi
[[ $hosts =~ ^[1-9][0-9]*$ ]] || fail "$name has no hosts. Run create.sh."
[[ ! ${HF_TOKEN:-} ]] || check_key
send_token
for ((host = 0; host < hosts; host++)); do
  on_hosts "$host" sweep "$root" "$host/$hosts" ${arguments[@]+"${arguments[@]}"}
done
