# shellcheck shell=bash
# Sourced by the scripts that try a warren out: a scratch folder, and data directories in it.

# begin_trial BINARY
# Sets `work` to a folder that is removed on exit, and `warren` to a copy of BINARY in it, which any
# user can run and no later build replaces.
begin_trial() {
    # Data directories are too big for /tmp where that is held in memory.
    export TMPDIR=${TMPDIR:-/var/tmp}
    work=$(mktemp --directory --tmpdir warren-test.XXXXXX)
    trap end_trial EXIT
    chmod 755 "$work"
    warren=$work/warren
    install "$1" "$warren"
}

end_trial() {
    remove_data_dir || true
    as_root rm -rf --one-file-system "$work"
}

remove_data_dir() {
    [[ -d $work/data ]] || return 0
    as_root "$warren" down --data-dir "$work/data"
    as_root rm -rf --one-file-system "$work/data"
}

# back_up_new_data_dir FOLDER VMM
back_up_new_data_dir() {
    as_root "$warren" setup --data-dir "$work/data" --vmm "$2"
    # At the tests' size, which spares each of their servers a boot.
    as_root WARREN_VMM="$2" WARREN_LISTEN=127.0.0.1:0 \
        "$warren" run --data-dir "$work/data" --memory-mib 512 -- true </dev/null
    as_root "$warren" backup --data-dir "$work/data" "$1"
}

# Prints the VMM that a server would choose here, or None.
hosts_vmm() {
    # The report counts even where doctor finds some other fault.
    { as_root "$warren" doctor --json "$@" || true; } |
        python3 -c 'import json, sys; print(json.load(sys.stdin)["vmm"])'
}
