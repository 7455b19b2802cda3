#!/usr/bin/env bash
# Install statecache as a user would, in a temporary folder, and run check_install.py on it.
#     try-install.sh pip|pipx|uv wheel|git [OPTIONS OF encode]
#     try-install.sh all
# Run `make wheel` first, which also installs pipx and uv. `git` installs the last commit.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
tools=$checkout/.venv/bin

fail() {
    echo "$1" >&2
    exit 2
}
usage="usage: $0 pip|pipx|uv wheel|git [OPTIONS OF encode], or $0 all"

if [ "$*" = all ]; then
    "$0" pip wheel # with the default model and embedder, which it downloads
    for pair in pipx:wheel uv:wheel pip:git pipx:git uv:git; do
        "$0" "${pair%:*}" "${pair#*:}" --model builtin --embedder none
    done
    exit
fi
[ $# -ge 2 ] || fail "$usage"
installer=$1 source=$2
shift 2

wheel=$(echo "$checkout"/dist/*.whl)
[ -f "$wheel" ] || fail "dist/ must hold one wheel: run make wheel"
python=$("$tools/python" -c 'import os, sys; print(os.path.realpath(sys.executable))')
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

unset PYTHONPATH VIRTUAL_ENV
export PIP_COMPILE=false XDG_CACHE_HOME=$scratch/cache XDG_DATA_HOME=$scratch/data
export PIPX_HOME=$scratch/pipx PIPX_BIN_DIR=$scratch/bin PIPX_MAN_DIR=$scratch/man
export UV_TOOL_DIR=$scratch/uv UV_TOOL_BIN_DIR=$scratch/bin

# The wheel gets a PATH with no compiler on it, nor anything else.
case $source in
wheel) package=$wheel path=$scratch/bin ;;
git) package=git+file://$checkout path=$scratch/bin:$PATH ;;
*) fail "$usage" ;;
esac

case $installer in
pip)
    environment=$scratch
    "$python" -m venv "$environment"
    PATH=$path pip install --quiet "$package"
    ;;
pipx)
    environment=$PIPX_HOME/venvs/statecache
    PATH=$path "$tools/pipx" install --quiet --backend pip --python "$python" "$package"
    ;;
uv)
    environment=$UV_TOOL_DIR/statecache
    PATH=$path "$tools/uv" tool install --quiet --python "$python" "$package"
    ;;
*) fail "$usage" ;;
esac

echo "$installer, from $source: $(du -sm "$environment"/lib | cut -f1) MB"
PATH=$scratch/bin "$environment/bin/python" "$checkout/scripts/check_install.py" statecache "$@"
