#!/bin/sh
# Creates .venv from the lock file.
set -eu
python=""
for candidate in ${PYTHON:-python3 python3.11 python3.12 python3.13 python3.14 python3.15}; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
        python=$candidate
        break
    fi
done
if [ -z "$python" ]; then
    echo "Install Python 3.11 or later, or set PYTHON to its path." >&2
    exit 1
fi

# With --clear: over one that another Python made, it would mix the two.
if "$python" -c 'import ensurepip' 2>/dev/null; then
    "$python" -m venv --clear .venv
else
    # Debian ships Python without pip, but pip runs straight from its wheel.
    "$python" -m venv --clear --without-pip .venv
    sh scripts/debian-package.sh python3-pip-whl
    wheel=$(ls .tools/usr/share/python-wheels/pip-*.whl)
    .venv/bin/python "$wheel/pip" install --quiet --no-index "$wheel"
fi
echo "Installing the locked dependencies into .venv/"
.venv/bin/python -m pip install --quiet --disable-pip-version-check --no-deps -r requirements.lock
.venv/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --no-build-isolation -e .
