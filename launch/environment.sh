# shellcheck shell=bash
# Sourced by run.sh and test.sh. Installs the project in a virtual environment, unless that is
# there and up to date, and puts it first on PATH.
#   PYTHON           the interpreter to build on, 3.11 or newer (default: python3)
#   BERT_JAX_VENV    where the environment goes (default: .venv in the checkout)
#   BERT_JAX_EXTRAS  extras, between commas: "tpu" or "cuda" for JAX's accelerator build, and "dev"
#                    for the tests and the linters
#   UV_EXCLUDE_NEWER uv's own: take the releases as they were at this time

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${BERT_JAX_VENV:-$checkout/.venv}
wanted="$checkout $(cksum < "$checkout/setup.py")${UV_EXCLUDE_NEWER:+ $UV_EXCLUDE_NEWER}"
installed=$(cat "$venv/installed" 2> /dev/null) || true

# Extras that are there stay on the list, or run.sh and test.sh would take turns to install.
extras=''
if [[ ${installed#* } == "$wanted" ]]; then extras=${installed%% *}; fi
for extra in $(tr , ' ' <<< "${BERT_JAX_EXTRAS:-}"); do
  [[ ,$extras, == *",$extra,"* ]] || extras+=${extras:+,}$extra
done

if [[ $installed != "$extras $wanted" ]]; then
  python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: bert_jax needs Python 3.11 or newer. Set PYTHON to such an interpreter." >&2
    exit 1
  fi
  echo "Installing bert_jax in $venv" >&2
  [[ $python == "$venv/bin/python" ]] || "$python" -m venv "$venv"
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv
  : > "$venv/installed" # An install that is cut short leaves neither the old nor the new.
  # Without --reinstall, uv keeps the versions that are there, whatever the time.
  # Without byte code, imports take twice as long wherever PYTHONDONTWRITEBYTECODE is set.
  (cd "$checkout" && "$venv/bin/uv" pip install --quiet --compile-bytecode ${UV_EXCLUDE_NEWER:+--reinstall} \
    --python "$venv/bin/python" --editable ".${extras:+[$extras]}")
  echo "$extras $wanted" > "$venv/installed"
fi
export PATH="$venv/bin:$PATH"
