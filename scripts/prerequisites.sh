# shellcheck shell=bash
# Sourced by the other scripts: enters the checkout, and installs what they need on Debian.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
target=$(realpath --canonicalize-missing "${CARGO_TARGET_DIR:-target}")
mkdir -p "$target"
export PATH="$PATH:/usr/local/sbin:/usr/sbin:/sbin"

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
    as_root "${apt[@]}" install --yes --no-install-recommends "${missing[@]}" >/dev/null
}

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
    need_packages ca-certificates curl gcc libc6-dev
    rust_is_ready "$@" && return
    export PATH="${CARGO_HOME:-$HOME/.cargo}/bin:$PATH"
    hash -r
    rust_is_ready "$@" && return

    step "Installing Rust $RUST_TOOLCHAIN with rustup"
    if ! command -v rustup >/dev/null; then
        curl --proto '=https' --fail --silent --show-error https://sh.rustup.rs |
            RUSTUP_INIT_SKIP_PATH_CHECK=yes sh -s -- -y --no-modify-path --default-toolchain none
        hash -r
    fi
    rustup toolchain install "$RUST_TOOLCHAIN" --no-self-update --profile minimal \
        --component clippy,rustfmt
    export RUSTUP_TOOLCHAIN=$RUST_TOOLCHAIN
    rust_is_ready "$@" || die "$(command -v cargo) hides rustup's cargo; put rustup's first on PATH"
}

build_release() {
    need_rust
    step "Building warren"
    cargo build --release --locked --package warren --target-dir "$target"
}
