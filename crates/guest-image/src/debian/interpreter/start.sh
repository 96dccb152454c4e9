#!/bin/sh
# Runs the code interpreter's server. With --wait, returns once that accepts connections.
if [ "${1:-}" = --wait ]; then
    exec bash -c 'until (: </dev/tcp/127.0.0.1/49999) 2>/dev/null; do sleep 0.5; done'
fi
exec flock --nonblock --conflict-exit-code 0 --close /dev/shm/interpreter.lock \
    /usr/bin/python3 /opt/interpreter/server.py
