#!/bin/sh
# Gets the outside programs that some tests use: Debian's Chromium, and the rest under .tools/.
# A test whose program is missing says so itself.
tools="$PWD/.tools"
mkdir -p "$tools"
if ! docker compose version >/dev/null 2>&1 && [ ! -x "$tools/compose/bin/docker-compose" ]; then
    micromamba create --quiet --yes --prefix "$tools/compose" --override-channels --channel conda-forge docker-compose=5 ||
        echo "Could not install Docker Compose." >&2 &
fi
if [ ! -d "$tools/node_modules/pyright" ]; then
    npm install --silent --no-audit --no-fund --no-save --ignore-scripts --prefix "$tools" \
        @nats-io/transport-node@3.5.0 @asyncapi/specs@6.11.1 ai@7.1.5 zod@4 pyright@1.1.414 ||
        echo "Could not install the npm packages." >&2 &
fi
if [ ! -x "$tools/bin/busybox" ] && [ ! -x "$tools/usr/bin/busybox" ]; then # the NATS image has no other tools
    sh scripts/debian-package.sh busybox || echo "Could not install BusyBox." >&2 &
fi
sh scripts/nats-server.sh oldest >/dev/null &
if ! command -v chromium >/dev/null; then
    [ "$(id -u)" = 0 ] || as_root="sudo -n"
    { ${as_root:-} apt-get update -qq &&
        ${as_root:-} env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium; } >/dev/null ||
        echo "Could not install Chromium." >&2
fi
wait
exit 0
