#!/bin/sh
# The entry point of a NATS container: nats-start.sh STORE_FOLDER COMMAND...
#
# With another key than its store's, or with none, nats-server sees no streams. It then deletes each one as soon as a
# service asks to make it again. So the store keeps the hash of its key, and the server starts only with that key.
set -eu
store="$1/jetstream"
mark="$1/jetstream-key.sha256"
shift

refuse() {
    echo "$@" >&2
    exit 1
}

has() {
    [ -d "$store" ] && [ -n "$(find "$store" -name "$1" | head -n 1)" ]
}

hash=$(printf %s "$JETSTREAM_KEY" | sha256sum)
again="delete deploy/secrets/nats.env, and run perdure secure again."
if [ -f "$mark" ]; then
    [ "$(cat "$mark")" = "$hash" ] ||
        refuse "This store is encrypted with another key. Put your copy of it in deploy/secrets/jetstream.key, $again"
elif has meta.key; then
    refuse "This store is encrypted, and $mark is missing. Put it back from your backup. If you have none," \
        "copy the store somewhere safe, and then write this line into that file: $hash"
elif [ "$JETSTREAM_KEY" != '""' ]; then
    # NATS would convert it in place, and then misread what is written until its next start.
    ! has meta.inf || refuse "This store is not encrypted. Make deploy/secrets/jetstream.key an empty file, $again"
    echo "$hash" >"$mark.new"
    sync "$mark.new"
    mv "$mark.new" "$mark"
fi
exec "$@"
