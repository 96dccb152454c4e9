# shellcheck shell=bash
# Runs cells in one shell. repl_kernel.py describes the exchange.
exec {_cells}<&"$1" {_replies}>&"$2"
set --
trap 'return 130 2>/dev/null' INT
while IFS= read -r -d '' _cell <&"$_cells"; do
    # A stray `break` or `continue` in the cell meets this loop, and not the one around it.
    # shellcheck disable=SC1090,SC2043
    for _ in once; do source <(printf '%s\n' "$_cell"); done
    _status=$?
    if ((_status)); then
        printf '{"error": ["ExitStatus", "%d", ""]}\n' "$_status"
    else
        printf '{}\n'
    fi >&"$_replies"
done
