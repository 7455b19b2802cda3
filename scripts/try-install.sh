#!/usr/bin/env bash
# Install statecache as a user would, away from the checkout and without the development
# dependencies, then run the demo on the C++ kernels.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

python3 -m venv venv
case "${1:-}" in
wheel)
    venv/bin/pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
    package=$(echo dist/*.whl)
    ;;
git) package="git+file://$checkout" ;;
*)
    echo "usage: $0 wheel|git" >&2
    exit 2
    ;;
esac

venv/bin/pip install --quiet --no-compile torch==2.13.0 "$package"
venv/bin/statecache demo --backend native
