#!/bin/sh
# Stands in for an executor: runs $EXECUTOR under $GDB, and shows the stack on reaching `square`.
exec "$GDB" --batch --nx \
    -ex 'set debuginfod enabled off' \
    -ex 'set print thread-events off' \
    -ex 'set breakpoint pending on' \
    -ex 'tbreak square' -ex run -ex 'backtrace 2' -ex continue \
    --args "$EXECUTOR" "$@"
