#!/bin/sh
# Unpacks one Debian package under .tools/, without root and without touching the system's package lists.
set -eu
tools="$PWD/.tools"
mkdir -p "$tools/apt/lists/partial" "$tools/apt/cache"
cd "$tools/apt"
apt() { apt-get -qq -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD/cache" -o APT::Sandbox::User="$(id -un)" "$@"; }
apt update || true # one unreachable source need not be the one that has the package
apt download "$1"
dpkg-deb -x "$1"_*.deb "$tools"
cd "$tools"
rm -rf apt
