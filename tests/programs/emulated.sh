#!/bin/sh
# Through a link named PROGRAM.emulated, runs PROGRAM in the emulator that the tests run in.
# shellcheck disable=SC2086 # The variable holds a command and its options.
exec $JITPORT_EMULATOR "${0%.emulated}" "$@"
