#!/bin/sh
# Gets programs from the host's apt sources, and installs nothing on the host.
#
# Usage: unpack.sh FOLDER PROGRAM=PACKAGE[,PACKAGE]...
#
# apt is told that no package is installed, so nothing on the host can conflict. The packages and
# all that they need, the C library included, are unpacked into a tree in FOLDER. FOLDER/bin gets a
# launcher for each program, or a link if PROGRAM is the path of a data file. FOLDER can be moved,
# also to another distribution.
set -eu
umask 022

if ! command -v apt-get >/dev/null; then
    echo "this host has no apt-get; use Warren's release archive, which needs none" >&2
    exit 1
fi
mkdir -p "$1/bin"
cd "$1"
shift
exec 9<.
flock 9

name=packages-$(echo "$@" | sha256sum | cut -c1-12)
work=$PWD/.partial
rm -rf "$work"
trap 'rm -rf "$work"' EXIT

download() {
    mkdir -p "$work/lists/partial" "$work/archives/partial"
    : >"$work/status"
    # The host's hooks would act on the host's own lists.
    cat >"$work/apt.conf" <<CONF
#clear APT::Update;
#clear DPkg;
Dir::State::status "$work/status";
Dir::State::extended_states "$work/extended_states";
Dir::State::lists "$work/lists";
Dir::Cache "$work";
Dir::Cache::archives "$work/archives";
Debug::NoLocking "true";
Acquire::Languages "none";
Acquire::Retries "3";
CONF
    packages=$(for wanted; do echo "${wanted#*=}"; done | tr , '\n' | sort -u)
    # One broken third-party source fails the update, yet the download may well work.
    apt-get -qq -c "$work/apt.conf" update >"$work/update.log" 2>&1 || true
    # shellcheck disable=SC2086 # One word for each package.
    apt-get -qq -c "$work/apt.conf" install --download-only --no-install-recommends $packages ||
        { cat "$work/update.log" >&2 && exit 1; }
}

extract() {
    tree=$work/tree
    for folder in bin lib lib64 sbin; do
        mkdir -p "$tree/usr/$folder"
        ln -s "usr/$folder" "$tree/$folder"
    done
    for archive in "$work"/archives/*.deb; do
        dpkg-deb --fsys-tarfile "$archive" >"$work/package.tar"
        tar --extract --file "$work/package.tar" --directory "$tree" --keep-directory-symlink \
            --no-same-owner --no-same-permissions --exclude ./usr/share/locale --exclude ./usr/share/man
        # shellcheck disable=SC2016 # dpkg-deb expands these.
        dpkg-deb --show --showformat '${Package} ${Version}\n' "$archive" >>"$tree/packages.txt"
    done
    find "$tree/usr/share/doc" -type f ! -name copyright -delete
    find "$tree" -type f -perm /6000 -exec chmod ug-s {} +
    # An absolute link would lead to the host's file.
    find "$tree" -lname '/*' | while read -r link; do
        ln --symbolic --relative --force --no-dereference "$tree$(readlink "$link")" "$link"
    done
    sync --file-system "$tree"
    mv "$tree" "$name"
}

# Prints the command that runs a program of the tree, in which $root is the tree.
# shellcheck disable=SC2016 # The launcher expands these.
command_for() {
    loader='"$libraries/ld-linux-x86-64.so.2" --inhibit-cache --library-path "$libraries"'
    case $1 in
    mmdebstrap)
        perl=$(basename "$name"/usr/share/perl/*.*.*)
        echo "exec $loader \"\$root/usr/bin/perl\" -I\"\$libraries/perl/$perl\"" \
            "-I\"\$root/usr/share/perl/$perl\" \"\$root/usr/bin/mmdebstrap\""
        ;;
    mmtarfilter)
        echo 'export PYTHONHOME="$root/usr";' "exec $loader \"\$root/usr/bin/python3\" -Bs \"\$root/usr/bin/$1\""
        ;;
    qemu-system-x86_64)
        echo 'export QEMU_MODULE_DIR="$libraries/qemu";' "exec $loader \"\$root/usr/bin/$1\"" \
            '-L "$root/usr/share/qemu" -L "$root/usr/share/seabios"'
        ;;
    cc)
        # It starts the assembler and the linker itself, and those need their libraries too. They
        # run under the host's loader, which must have the host's C library.
        mkdir -p "$name/without-libc"
        (cd "$name/without-libc" && ln -sf ../usr/lib/x86_64-linux-gnu/lib*.so* . && rm -f libc.so* libm.so*)
        echo 'export PATH="$root/usr/bin:$PATH" LD_LIBRARY_PATH="$root/without-libc";' \
            'exec "$root/usr/bin/gcc" --sysroot="$root"'
        ;;
    *)
        folder=usr/bin
        [ -e "$name/$folder/$1" ] || folder=usr/sbin
        [ -e "$name/$folder/$1" ] || { echo "no package holds $1" >&2 && exit 1; }
        echo "exec $loader \"\$root/$folder/$1\""
        ;;
    esac
}

if [ ! -d "$name" ]; then
    download "$@"
    extract
fi
mkdir -p "$work"
for wanted; do
    program=${wanted%%=*}
    case $program in
    /*) ln -s "../$name$program" "$work/launcher" ;;
    *)
        command=$(command_for "$program")
        cat >"$work/launcher" <<LAUNCHER
#!/bin/sh
root=\${0%/*}/../$name
libraries=\$root/usr/lib/x86_64-linux-gnu
$command "\$@"
LAUNCHER
        chmod 755 "$work/launcher"
        sync "$work/launcher"
        ;;
    esac
    mv "$work/launcher" "bin/${program##*/}"
done
