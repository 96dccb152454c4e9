# shellcheck shell=sh
# Chromium takes debuggers only with a profile outside its default folder. Their port is one that is
# never exposed: devtools.conf is the way in.
CHROMIUM_FLAGS="$CHROMIUM_FLAGS --user-data-dir=$HOME/.local/share/chromium --remote-debugging-port=49983
    --no-first-run --no-default-browser-check --start-maximized --password-store=basic
    --hide-crash-restore-bubble --disable-gpu --disable-background-networking --disable-component-update
    --disable-features=OptimizationHints,NetworkTimeServiceQuerying"
