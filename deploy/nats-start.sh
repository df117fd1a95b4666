#!/bin/sh
# The entry point of a NATS container: nats-start.sh STORE_FOLDER COMMAND...
#
# With another key than its store's, or with none, nats-server sees no streams. It then deletes each one as soon as a
# service asks to make it again. So the store keeps the hash of its key, and the server starts only with that key.
set -eu
mark="$1/jetstream-key.sha256"
shift
hash=$(printf %s "$JETSTREAM_KEY" | sha256sum)
if [ -f "$mark" ]; then
    if [ "$(cat "$mark")" != "$hash" ]; then
        echo "This store is encrypted with another key. Put your copy of it in deploy/secrets/jetstream.key," \
            "delete deploy/secrets/nats.env, and run perdure secure again." >&2
        exit 1
    fi
elif [ "$JETSTREAM_KEY" != '""' ]; then
    echo "$hash" >"$mark.new"
    sync "$mark.new"
    mv "$mark.new" "$mark"
fi
exec "$@"
