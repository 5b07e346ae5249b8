# Shared by run and packaging.

# For the extension, whose generated C fails -Wextra.
# tests/kernels/test_backends.py holds csrc/ to stricter warnings.
STRICT_CFLAGS="-Wall -Werror"

step() { printf '\n== %s (%s s)\n' "$1" "$SECONDS"; }

# Prints the folder of a conda-forge package, which is installed on first use.
conda_prefix() {
    local prefix="${XDG_CACHE_HOME:-$HOME/.cache}/ggmlq-ci/$1"
    if [ ! -e "$prefix/.complete" ]; then
        rm -rf "$prefix"
        micromamba create -q -y -p "$prefix" -c conda-forge "$2" >&2 || return
        touch "$prefix/.complete"
    fi
    echo "$prefix"
}

# The README's set-up command that contains this word.
readme_command() { grep -m 1 "^python3 -m venv .*$1" README.md; }
