# Shared by run, packaging and windows.

shopt -s inherit_errexit

# For the extension, whose generated C fails -Wextra.
# tests/kernels/test_backends.py holds csrc/ to stricter warnings.
STRICT_CFLAGS="-Wall -Werror"

step() { printf '\n== %s (%s s)\n' "$1" "$SECONDS"; }

# name, command...: prints a folder, which the command gets as its last argument on first use.
cached() {
    local folder="${XDG_CACHE_HOME:-$HOME/.cache}/ggmlq-ci/$1"
    if [ ! -e "$folder/.complete" ]; then
        rm -rf "$folder"
        mkdir -p "$(dirname "$folder")"
        "${@:2}" "$folder" >&2
        touch "$folder/.complete"
    fi
    echo "$folder"
}

# name, package, options...: prints the folder of a conda-forge package.
conda_prefix() { cached "$1" micromamba create -q -y -c conda-forge "${@:2}" -p; }

# The README's set-up command that contains this word.
readme_command() { grep -m 1 "^python3 -m venv .*$1" README.md; }
