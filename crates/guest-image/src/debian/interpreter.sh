#!/bin/sh
# Runs as root inside the interpreter's template, after base.sh.
# Usage: interpreter.sh PACKAGE...
set -eu

export DEBIAN_FRONTEND=noninteractive
apt-get -qq update --error-on=any
apt-get -qq install --no-install-recommends "$@"
apt-get clean
find /var/lib/apt/lists -type f -delete
find /var/log -type f -exec truncate --size 0 {} +

chmod -R a+rX /opt/interpreter
install /opt/interpreter/start.sh /usr/local/bin/warren-interpreter

for language in bash javascript; do
    mkdir -p "/usr/local/share/jupyter/kernels/$language"
    cat > "/usr/local/share/jupyter/kernels/$language/kernel.json" <<END
{"argv": ["python3", "/opt/interpreter/repl_kernel.py", "$language", "-f", "{connection_file}"],
 "display_name": "$language", "language": "$language"}
END
done

# Precompile the server and build the font cache, so that no boot has to.
python3 -m compileall -q /opt/interpreter
setpriv --reuid user --regid user --clear-groups env HOME=/home/user \
    python3 -c 'import matplotlib.font_manager'
