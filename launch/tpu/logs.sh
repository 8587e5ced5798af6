#!/usr/bin/env bash
# Follows the log of every host, or with --worker N of one. Only one host reports progress.
set -euo pipefail
source "$(dirname "$0")/common.sh"
on_hosts "$worker" logs
