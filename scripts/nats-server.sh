#!/bin/sh
# Prints the path of a nats-server, fetching the system's package if there is none.
set -eu
if [ -n "${PERDURE_NATS_SERVER:-}" ]; then
    echo "$PERDURE_NATS_SERVER"
    exit
fi
find_server() {
    for server in nats-server /usr/sbin/nats-server "$PWD/.tools/usr/sbin/nats-server"; do
        command -v "$server" && return
    done
    return 1
}
find_server && exit
if command -v apt-get >/dev/null; then
    echo "Unpacking the nats-server package into .tools/" >&2
    sh scripts/debian-package.sh nats-server >&2 || true
elif command -v brew >/dev/null; then
    brew install nats-server >&2 || true
fi
find_server && exit
echo "Install nats-server 2.9.10 or later (apt install nats-server, or brew install nats-server)," \
    "or set PERDURE_NATS_SERVER to its path." >&2
exit 1
