#!/bin/sh
# Usage: install-release.sh COMMIT
# Installs that commit from git under .tools/, with its own locked dependencies, and prints its folder.
set -eu
folder="$PWD/.tools/releases/$1"
if [ ! -f "$folder/.venv/.installed" ]; then
    if ! git cat-file -e "$1^{commit}" 2>/dev/null; then
        echo "Commit $1 is not in this clone. In a shallow one, run: git fetch --unshallow" >&2
        exit 1
    fi
    rm -rf "$folder"
    mkdir -p "$folder"
    git archive "$1" | tar -x -C "$folder"
    (cd "$folder" && sh scripts/venv.sh >&2 && touch .venv/.installed)
fi
echo "$folder"
