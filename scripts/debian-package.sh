#!/bin/sh
# Usage: debian-package.sh PACKAGE [SUITE]
# Unpacks one Debian package under .tools/, without root and without touching the system's package lists.
# With a suite, it takes that suite's build from the system's own mirror, and unpacks it as .tools/SUITE/PACKAGE.
set -eu
package=$1
suite=${2:-}
tools="$PWD/.tools"
mkdir -p "$tools"
scratch=$(mktemp -d "$tools/apt.XXXXXX")
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$scratch/lists/partial" "$scratch/cache"
cd "$scratch"

set -- -qq -o Dir::State::Lists="$scratch/lists" -o Dir::Cache="$scratch/cache" -o APT::Sandbox::User="$(id -un)"
if [ -n "$suite" ]; then
    # Other vendors name their suites after Debian's too, so only what Debian has signed is taken.
    keyring=/usr/share/keyrings/debian-archive-keyring.gpg
    release=$(. /etc/os-release && [ "$ID" = debian ] && echo "$VERSION_CODENAME") || {
        echo "This system has no Debian mirror to take $package from." >&2
        exit 1
    }
    apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $release" "Component: main" | sort -u |
        while read -r mirror; do echo "deb [signed-by=$keyring] $mirror $suite main"; done >sources.list
    set -- "$@" -o Dir::Etc::SourceList="$scratch/sources.list" -o Dir::Etc::SourceParts=/dev/null
    set -- "$@" -o Dir::State::Status=/dev/null -o APT::Default-Release= # or an installed, newer build would win
fi
apt-get "$@" update || true # one unreachable source need not be the one that has the package
apt-get "$@" download "$package"
if [ -z "$suite" ]; then
    dpkg-deb -x "$package"_*.deb "$tools"
else
    # Moved into place whole, so that nobody finds half a program.
    dpkg-deb -x "$package"_*.deb "$package"
    mkdir -p "$tools/$suite"
    mv "$package" "$tools/$suite/" || [ -d "$tools/$suite/$package" ]
fi
