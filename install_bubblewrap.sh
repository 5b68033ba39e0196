#!/usr/bin/env bash
# Installs bubblewrap, which isolates model-written code, if it is missing. It never prompts.
set -euo pipefail

command -v bwrap >/dev/null && exit 0

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo -n "$@"; fi </dev/null; }
apt_get() { as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq "$@"; }

if command -v apt-get >/dev/null; then
  apt_get install -y bubblewrap 2>/dev/null || { apt_get update || true; apt_get install -y bubblewrap; }
elif command -v dnf >/dev/null; then
  as_root dnf install -qy bubblewrap
else
  exit 1
fi
