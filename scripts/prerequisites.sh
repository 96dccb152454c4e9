# shellcheck shell=bash
# Sourced by the other scripts: enters the checkout, and gets what they need on Debian. No
# package that the host has is removed, upgraded or downgraded.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
target=$(realpath --canonicalize-missing "${CARGO_TARGET_DIR:-target}")
mkdir -p "$target"
# Where warren looks for the programs that the host lacks.
unpacked=/usr/local/lib/warren
export PATH="$PATH:/usr/local/sbin:/usr/sbin:/sbin:$unpacked/bin"

# Installed where the host's own Rust is missing or too old.
readonly RUST_TOOLCHAIN=1.95.0

step() { printf '\n==> %s\n' "$*" >&2; }

die() {
    echo "$0: $*" >&2
    exit 1
}

as_root() {
    if ((EUID == 0)); then
        env "$@"
    else
        command -v sudo >/dev/null || die "run this as root, or install sudo"
        # Without SUDO_*, warren behaves as it does when root starts it.
        sudo --preserve-env env -u SUDO_UID -u SUDO_GID -u SUDO_USER "PATH=$PATH" HOME=/root "$@"
    fi
}

# Prints a value from the [workspace.package] table.
workspace_value() { sed -n "s/^$1 = \"\(.*\)\"$/\1/p" Cargo.toml; }

version_at_least() { printf '%s\n' "$2" "$1" | sort --check=quiet --version-sort; }

# Prints a short digest of the names and contents of the files that `find "$@"` lists.
digest_of() {
    find "$@" -type f -print0 | LC_ALL=C sort -z | xargs -0 sha256sum | sha256sum | cut -c1-16
}

# unpack PROGRAM=PACKAGE...
unpack() {
    step "Unpacking ${*%%=*} into $unpacked"
    as_root crates/programs/src/unpack.sh "$unpacked" "$@" || die "cannot get ${*%%=*}"
    hash -r
}

# Gets the programs that `warren setup` would, in the same way. A NEED is a word of the table's first
# column.
# need_programs NEED...
need_programs() {
    local need program package missing=()
    while read -r need program package; do
        [[ " $* " == *" $need "* ]] || continue
        [[ $program == /* && -e $program || -e $unpacked/bin/${program##*/} ]] ||
            command -v "$program" >/dev/null || missing+=("$program=$package")
    done <crates/programs/src/programs.txt
    ((${#missing[@]} == 0)) || unpack "${missing[@]}"
}

# For what cannot run from a folder, such as a database server. It only ever adds packages.
need_packages() {
    local package missing=()
    if ! command -v apt-get >/dev/null; then
        echo "This host has no apt-get. Make sure that it has its own versions of: $*" >&2
        return
    fi
    for package; do
        [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    step "Installing ${missing[*]}"
    local apt=(DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    # One broken third-party source fails the update, yet the install may well work.
    as_root "${apt[@]}" update || true
    apt+=(install --yes --no-remove --no-install-recommends "${missing[@]}")
    # In apt's plan, a version in brackets is one that it would replace.
    local plan
    if ! plan=$(env "${apt[@]}" --simulate) || grep -E '^Inst \S+ \[' <<<"$plan" >&2; then
        die "apt would change this host's packages to install ${missing[*]}; install them yourself"
    fi
    as_root "${apt[@]}" >/dev/null
}

# The guest's agent is linked statically.
need_compiler() {
    echo 'int main() {}' | cc -static -x c -o /dev/null - 2>/dev/null && command -v ar >/dev/null && return
    # Installing libc6-dev would upgrade the host's C library to match.
    [[ -x $unpacked/compiler/bin/cc ]] || unpacked=$unpacked/compiler unpack cc=gcc,libc6-dev ar=binutils
    export PATH=$unpacked/compiler/bin:$PATH
}

need_curl() { command -v curl >/dev/null || unpack curl=curl; }

# Whether cargo is new enough, and has the given subcommands.
rust_is_ready() {
    local version subcommand
    version=$(cargo --version 2>/dev/null | cut -d' ' -f2) || return
    version_at_least "$version" "$(workspace_value rust-version)" || return
    for subcommand; do
        cargo "$subcommand" --version &>/dev/null || return
    done
}

# Provides a C compiler and Rust. An existing default toolchain stays the default.
# shellcheck disable=SC2120  # The subcommands are optional.
need_rust() {
    [[ -s /etc/ssl/certs/ca-certificates.crt ]] || need_packages ca-certificates
    need_compiler
    rust_is_ready "$@" && return
    export PATH="${CARGO_HOME:-$HOME/.cargo}/bin:$PATH"
    hash -r
    rust_is_ready "$@" && return

    step "Installing Rust $RUST_TOOLCHAIN with rustup"
    if ! command -v rustup >/dev/null; then
        need_curl
        curl --proto '=https' --fail --silent --show-error https://sh.rustup.rs |
            RUSTUP_INIT_SKIP_PATH_CHECK=yes sh -s -- -y --no-modify-path --default-toolchain none
        hash -r
    fi
    rustup toolchain install "$RUST_TOOLCHAIN" --no-self-update --profile minimal \
        --component clippy,rustfmt
    export RUSTUP_TOOLCHAIN=$RUST_TOOLCHAIN
    rust_is_ready "$@" || die "$(command -v cargo) hides rustup's cargo; put rustup's first on PATH"
}
