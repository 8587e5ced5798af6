# shellcheck shell=bash disable=SC2034
# Sourced by the scripts beside it: their options, and the calls to gcloud that they share.
# They run on the user's machine, and so keep to bash 3.2 and the BSD tools of macOS.

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
name=${BERT_JAX_SLICE:-} zone=${BERT_JAX_ZONE:-} type=${BERT_JAX_TYPE:-} root=${BERT_JAX_ROOT:-}
project='' runtime='' spot='' dry_run='' delete='' alpha='' worker=all interval=60 stall=60
# The day's start, and not this moment: setting up again then installs nothing, and a clock that is
# a little ahead does no harm.
today=$(date -u +%Y-%m-%d)
packages=$today
arguments=() create_flags=() ssh_flags=()

usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
  cat << 'END'

  --name NAME         the slice (or BERT_JAX_SLICE)
  --zone ZONE         (or BERT_JAX_ZONE)
  --type TYPE         v4-32, v5e-16, v5p-8, v6e-16... (or BERT_JAX_TYPE)
  --root gs://DIR     holds records/ and runs/ (or BERT_JAX_ROOT)
  --project ID        default: gcloud's
  --runtime NAME      default: the usual one for the type
  --spot              cheaper, and may be pre-empted
  --create-flag FLAG  for gcloud's create, as in --create-flag=--internal-ips; repeat it for more
  --ssh-flag FLAG     for gcloud's ssh and scp, as in --ssh-flag=--internal-ip; repeat it for more
  --alpha             use gcloud's alpha track, which has more flags
  --packages DATE     hosts install what had been released when this day began in UTC (default:
                      today), or with "newest" the newest, for an index that gives no dates
  --dry-run           print the gcloud commands, and run none

If HF_TOKEN is set, the hosts get it, for private and gated models.
END
}

fail() {
  echo "error: $*" >&2
  exit 1
}

# set_option --OPTION VALUE
set_option() {
  case $1 in
    --create-flag) create_flags+=("$2") ;;
    --ssh-flag) ssh_flags+=("$2") ;;
    *) printf -v "${1#--}" %s "$2" ;;
  esac
}

with_value='^--(name|zone|type|root|project|runtime|worker|interval|stall|packages|create-flag|ssh-flag)(=|$)'
while (($#)); do
  if [[ $1 =~ $with_value ]]; then
    if [[ $1 == *=* ]]; then
      set_option "${1%%=*}" "${1#*=}"
    else
      (($# > 1)) || fail "$1 needs a value."
      set_option "$1" "$2"
      shift
    fi
    shift
    continue
  fi
  case $1 in
    --alpha) alpha=1 ;;
    --spot) spot=1 ;;
    --delete) delete=1 ;;
    --dry-run) dry_run=1 ;;
    -h | --help) usage && exit ;;
    --) arguments=("${@:2}") && break ;;
    *) fail "$1 is not an option. See --help. The program's own arguments go after --." ;;
  esac
  shift
done
[[ $name && $zone ]] || fail "Name the slice with --name and --zone."
[[ $name =~ ^[a-z][a-z0-9-]*$ ]] || fail "--name must be lower-case letters, digits and hyphens."
[[ $stall =~ ^(0|[1-9][0-9]{0,5})$ ]] || fail "--stall must be a whole number of minutes, or 0 for no limit."
where=("--zone=$zone" ${project:+"--project=$project"})

if [[ $packages == newest ]]; then
  cut_off=''
elif [[ $packages =~ ^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])$ && ! $packages > $today ]]; then
  cut_off=UV_EXCLUDE_NEWER=${packages}T00:00:00Z
else
  fail "--packages must be \"newest\", or a date such as $today and no later than that."
fi

# gcloud would refuse a flag for ssh only once the slice is there, and billed.
for flag in ${create_flags[@]+"${create_flags[@]}"} ${ssh_flags[@]+"${ssh_flags[@]}"}; do
  case ${flag%%=*} in
    --tunnel-through-iap | --batch-size | --autocheckpoint-enabled)
      [[ $alpha ]] || fail "Only gcloud's alpha track has ${flag%%=*}. Add --alpha."
      ;;
    --?*) ;;
    *) fail "'$flag' is not a flag of gcloud. Write --FLAG or --FLAG=VALUE, as in --ssh-flag=--internal-ip." ;;
  esac
done

# Joins words so that any POSIX shell reads them back as they are.
quoted() {
  local word line='' mark="'\\''"
  for word in "$@"; do
    [[ $word =~ ^[A-Za-z0-9_./:=,@+-]+$ ]] || word="'${word//\'/$mark}'"
    line+=" $word"
  done
  printf '%s\n' "${line# }"
}

tpus() {
  local command=(gcloud ${alpha:+alpha} compute tpus "$@" "${where[@]}")
  if [[ $dry_run ]]; then quoted "${command[@]}"; else "${command[@]}"; fi
}

# Without these, ssh waits for ever on a host that is pre-empted during a command.
ssh_flags+=(--ssh-flag=-oConnectTimeout=20 --ssh-flag=-oServerAliveInterval=30)

# over_ssh WORKER COMMAND. With no input, gcloud makes a first key without asking for a passphrase,
# and ssh does not suspend a script that runs in the background of a terminal.
over_ssh() {
  tpus tpu-vm ssh "$name" "--worker=$1" "--command=$2" "${ssh_flags[@]}" < /dev/null
}

# copy_to_hosts FILE NAME FLAG...: NAME is relative to each host's home.
copy_to_hosts() {
  tpus tpu-vm scp "$1" "$name:$2" --worker=all "${@:3}" "${ssh_flags[@]/#--ssh-flag=/--scp-flag=}" < /dev/null
}

# on_hosts WORKER VERB ARGUMENT...: runs host.sh there.
on_hosts() {
  over_ssh "$1" "$(quoted bash bert_jax/launch/host.sh "${@:2}")"
}

# gcloud refuses to copy to a pod while an ssh-agent holds other keys and not gcloud's own. Only a
# key with a passphrase needs the agent at all.
check_key() {
  local key=$HOME/.ssh/google_compute_engine
  if [[ $dry_run || ! -e $key ]] || ssh-keygen -y -P '' -f "$key" &> /dev/null; then
    unset SSH_AUTH_SOCK
  elif ! ssh-add -T "$key.pub" &> /dev/null; then
    fail "$key has a passphrase, which every host would ask for. Run ssh-add $key."
  fi
}

state() {
  tpus queued-resources describe "$name" \
    '--format=value(state.state,state.stateInitiator,state.failedData.error.message)'
}

# Sets `now` to the request's state, if gcloud gives one, and `why` to who or what caused it.
look() {
  read -r now why <<< "$(state 2> /dev/null | tr '\t' ' ')"
}

# `describe` fails alike with no request and with no network, and `list` only with the second.
is_absent() {
  local names
  names=$(tpus queued-resources list '--format=value(name.basename())') && ! grep -qx "$name" <<< "$names"
}

check_type() {
  local usual=''
  local newer="Make the hosts with Compute Engine or GKE, and run launch/host.sh on each."
  case $type in
    v4-*) usual=tpu-ubuntu2204-base ;;
    v5e-* | v5litepod-*) usual=v2-alpha-tpuv5-lite type=v5litepod-${type#*-} ;;
    v5p-*) usual=v2-alpha-tpuv5 ;;
    v6e-*) usual=v2-alpha-tpuv6e ;;
    [Tt][Pp][Uu]7* | [Vv]7*) fail "These scripts use queued resources, which do not support $type. $newer" ;;
  esac
  runtime=${runtime:-$usual}
  [[ $type && $runtime ]] ||
    fail "Give a --type from v4 to v6e, such as v5e-16. An older one needs --runtime too, and a newer one cannot be queued. $newer"
}

create() {
  check_type
  tpus queued-resources create "$name" "--node-id=$name" "--accelerator-type=$type" \
    "--runtime-version=$runtime" ${spot:+--spot} ${create_flags[@]+"${create_flags[@]}"}
}

wait_for_slice() {
  while look; [[ $now != ACTIVE ]]; do
    case $now in
      FAILED | SUSPENDING | SUSPENDED) fail "The request is $now${why:+ ($why)}. Run delete.sh, and try again." ;;
      '') if is_absent; then fail "The request was deleted."; fi ;;
    esac
    echo "$name is ${now:-not answering}." >&2
    sleep "$interval"
  done
}

destroy() {
  tpus queued-resources delete "$name" --force --quiet
}

# finish STATUS: ends the script, and with --delete the slice.
finish() {
  if [[ $delete ]]; then
    for _ in 1 2 3; do
      if destroy || is_absent; then exit "$1"; fi
      sleep "$interval"
    done
    fail "$name could not be deleted. It costs money until you run delete.sh."
  fi
  echo "$name costs money until you run delete.sh."
  exit "$1"
}

# A folder that only this user can read. A script with an EXIT trap of its own calls clean_up.
scratch=''
make_scratch() {
  [[ $scratch ]] || scratch=$(mktemp -d)
}

clean_up() {
  [[ ! $scratch ]] || rm -rf "$scratch"
}
trap clean_up EXIT

# The token travels as a file, since gcloud logs its commands and `ps` shows them. host.sh knows
# the file's name. With -p, the hosts' copies are as private as this one from their first byte.
token_file=.bert_jax_hf_token
send_token() {
  [[ ${HF_TOKEN:-} ]] || return 0
  make_scratch
  [[ $dry_run ]] || (umask 077 && printf %s "$HF_TOKEN" > "$scratch/token") || return
  copy_to_hosts "$scratch/token" "$token_file" --scp-flag=-p
}

# Packs this checkout as it is, with uncommitted changes and without ignored files. It does so
# once, so that edits made during a run do not reach the hosts with a later restart.
archive=''
pack() {
  local checkout=$here/../.. file
  [[ ! -e $archive ]] || return 0
  make_scratch
  archive=$scratch/bert_jax.tar.gz
  # macOS's tar would add a ._ file, or a header that the hosts warn of, for each extended attribute.
  git -C "$checkout" ls-files -z --cached --others --exclude-standard |
    while IFS= read -r -d '' file; do
      if [[ -e $checkout/$file ]]; then printf '%s\0' "$file"; fi
    done | COPYFILE_DISABLE=1 tar --no-xattrs -czf "$archive" -C "$checkout" --null -T - ||
    fail "The checkout could not be packed. It must be a git clone."
}

# The last copy's files go first, or Python would still import a module that has since moved.
# Whatever else is in the folder stays.
set_up() {
  local unpack=(
    'mkdir -p bert_jax && cd bert_jax && touch .copied && xargs -d "\n" rm -f -- < .copied &&'
    'tar -xzvf ../bert_jax.tar.gz --quoting-style=literal > .copied &&'
    ${cut_off:+"$cut_off"} 'bash launch/host.sh setup'
  )
  # A token from an earlier set-up may have been revoked since, and then fails every download.
  [[ ${HF_TOKEN:-} ]] || unpack=("rm -f $token_file &&" "${unpack[@]}")
  pack
  copy_to_hosts "$archive" bert_jax.tar.gz && send_token && over_ssh all "${unpack[*]}"
}

check_root() {
  [[ $root ]] || fail "Give --root: a gs:// folder, or any that all the hosts share."
}

# start_job VERB
start_job() {
  on_hosts all "$1" "$root" ${arguments[@]+"${arguments[@]}"}
}

# spread COMMAND: each host gets a shard of that command of bert-jax.
spread() {
  check_root
  local count hosts host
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
    on_hosts "$host" "$1" "$root" "$host/$hosts" ${arguments[@]+"${arguments[@]}"}
  done
}
