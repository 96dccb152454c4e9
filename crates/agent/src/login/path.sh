# shellcheck shell=sh
# Written at each boot. Restores the PATH that the template or the caller set, which /etc/profile
# has just replaced. The profile's other folders follow it.
if [ -n "${WARREN_PATH-}" ]; then
    warren_rest=${PATH-}:
    PATH=$WARREN_PATH
    while [ -n "$warren_rest" ]; do
        warren_folder=${warren_rest%%:*}
        warren_rest=${warren_rest#*:}
        case ":$PATH:" in
            *":$warren_folder:"*) ;;
            *) PATH=$PATH${warren_folder:+:$warren_folder} ;;
        esac
    done
    export PATH
    unset warren_rest warren_folder
fi
