#!/bin/sh
# Stands in for an executor: runs $EXECUTOR, and prints the status that controllers throw away.
"$EXECUTOR" "$@"
echo "status $?"
