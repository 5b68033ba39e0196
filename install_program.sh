#!/usr/bin/env bash
# install_program.sh COMMAND PACKAGE: installs a system package if its command is missing. It never prompts.
set -euo pipefail

command -v "$1" >/dev/null && exit 0

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo -n "$@"; fi </dev/null; }
apt_get() { as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq --no-install-recommends "$@"; }

if command -v apt-get >/dev/null; then
  apt_get install -y "$2" 2>/dev/null || { apt_get update || true; apt_get install -y "$2"; }
elif command -v dnf >/dev/null; then
  as_root dnf install -qy "$2"
else
  exit 1
fi
