#!/bin/sh
# Runs as root inside the base template, once its packages are installed.
set -eu

useradd --create-home --uid 1000 --user-group --groups sudo --shell /bin/bash user

cat > /etc/sudoers.d/sandbox <<'END'
# Looking up the host's name would stall every sudo in a sandbox without a network.
Defaults !fqdn
user ALL=(ALL:ALL) NOPASSWD: ALL
END
chmod 440 /etc/sudoers.d/sandbox

cat > /etc/hosts <<'END'
127.0.0.1 localhost
127.0.1.1 sandbox
::1 localhost ip6-localhost ip6-loopback
END

cat > /etc/pip.conf <<'END'
[global]
disable-pip-version-check = true
root-user-action = ignore
END

echo LANG=C.UTF-8 > /etc/default/locale

# A login shell resets PATH, and Debian adds pip's folder only if it exists already.
cat > /etc/profile.d/sandbox.sh <<'END'
export LANG="${LANG:-C.UTF-8}"
export PATH="$HOME/.local/bin:$PATH"
END

find /var/log -type f -exec truncate --size 0 {} +
rm -f /var/cache/debconf/*-old /var/lib/dpkg/*-old
