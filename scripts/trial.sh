# shellcheck shell=bash
# Sourced by the scripts that try a warren out: a scratch folder, and data directories in it.

# begin_trial BINARY
# Sets `work` to a folder that is removed on exit, and `warren` to a copy of BINARY in it, which any
# user can run and no later build replaces.
begin_trial() {
    # Data directories are too big for /tmp where that is held in memory.
    export TMPDIR=${TMPDIR:-/var/tmp}
    work=$(mktemp --directory --tmpdir warren.XXXX)
    trap end_trial EXIT
    chmod 755 "$work"
    warren=$work/warren
    install "$1" "$warren"
}

end_trial() {
    remove_data_dir || true
    ! mountpoint --quiet "$work/x" || as_root umount --lazy "$work/x"
    as_root rm -rf --one-file-system "$work"
}

# Moves TMPDIR to a sparse XFS image. Without reflinks, each of a dozen data directories would
# preallocate an image of its own, of 4 GiB or more. Here they take only the blocks that differ.
use_scratch_with_reflinks() {
    local free device=
    truncate --size 200G "$work/scratch.img"
    as_root mkfs.xfs -q -m reflink=1 -l size=64m "$work/scratch.img"
    # Discards give deleted files back to the host. A device that has held a store's image keeps
    # them turned off, so this takes a number that servers do not reach.
    for free in /dev/loop{200..220}; do
        as_root losetup "$free" "$work/scratch.img" 2>/dev/null && device=$free && break
    done
    [[ -n $device ]] || device=$(as_root losetup --find --show "$work/scratch.img")
    as_root losetup --direct-io=on "$device" || true
    # The name is short because the paths of sockets under it have a limit.
    mkdir "$work/x"
    as_root mount -o discard,noatime "$device" "$work/x"
    # This takes effect at the unmount.
    as_root losetup --detach "$device"
    as_root chmod 1777 "$work/x"
    TMPDIR=$work/x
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
