#!/bin/sh
# Usage: nats-server.sh [oldest]
# Prints the path of a nats-server: one as new as compose.yaml's if it can be had, or else the system's.
# With `oldest`, it prints the oldest one that is supported. What it fetches is kept under .tools/.
set -eu
oldest=2.9.10
current=$(sed -n 's/.*image: nats:\([0-9.]*\).*/\1/p' compose.yaml)

# Prints nothing for a program that does not run here.
version_of() { "$1" --version 2>/dev/null | sed -n 's/^nats-server: v\([0-9.]*\).*/\1/p'; }
is_at_least() { [ "$(printf '%s\n' "$1" "$2" | sort -t . -k 1,1n -k 2,2n -k 3,3n | head -n 1)" = "$2" ]; }
is_oldest() { [ "$1" = "$oldest" ]; }
is_current() { is_at_least "$1" "$current"; }
is_supported() { is_at_least "$1" "$oldest"; }

# Ends the script with the first of these programs whose version passes the check.
choose() {
    check=$1
    shift
    for server in "$@"; do
        if "$check" "$(version_of "$server")"; then
            command -v "$server"
            exit
        fi
    done
}

choose_installed() { choose "$1" nats-server /usr/sbin/nats-server "$PWD/.tools/usr/sbin/nats-server"; }

choose_from_suite() {
    folder="$PWD/.tools/$2/nats-server"
    if [ ! -d "$folder" ] && command -v apt-get >/dev/null; then
        echo "Unpacking nats-server from Debian's $2 suite into .tools/" >&2
        sh scripts/debian-package.sh nats-server "$2" >&2 || true
    fi
    choose "$1" "$folder/usr/sbin/nats-server" "$folder/usr/bin/nats-server"
}

case "${1:-}" in
"") ;;
oldest)
    choose_installed is_oldest
    choose_from_suite is_oldest bookworm
    echo "Could not get nats-server $oldest, which is Debian 12's." >&2
    exit 1
    ;;
*)
    echo "Usage: nats-server.sh [oldest]" >&2
    exit 2
    ;;
esac

if [ -n "${PERDURE_NATS_SERVER:-}" ]; then
    echo "$PERDURE_NATS_SERVER"
    exit
fi
choose_installed is_current
choose_from_suite is_current forky
echo "Could not get nats-server $current or later, so looking for an older one." >&2
choose_installed is_supported
if command -v apt-get >/dev/null; then
    echo "Unpacking the nats-server package into .tools/" >&2
    sh scripts/debian-package.sh nats-server >&2 || true
elif command -v brew >/dev/null; then
    brew install nats-server >&2 || true
fi
choose_installed is_supported
echo "Install nats-server $oldest or later (apt install nats-server, or brew install nats-server)," \
    "or set PERDURE_NATS_SERVER to its path." >&2
exit 1
