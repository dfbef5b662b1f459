#!/bin/sh
# Stands in for an executor: runs $EXECUTOR under $GDB, and has it find `square` in that function
# and again as the process exits.
exec "$GDB" --batch --nx \
    -ex 'set debuginfod enabled off' \
    -ex 'set print thread-events off' \
    -ex 'set breakpoint pending on' \
    -ex 'tbreak square' -ex run -ex 'backtrace 1' -ex 'info address square' \
    -ex 'tbreak exit' -ex continue -ex 'info address square' -ex kill \
    --args "$EXECUTOR" "$@"
