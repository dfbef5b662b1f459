#!/usr/bin/env bash
# foreign_symbols.sh ARCHIVE: fails, and names them, if the freestanding library needs any symbols
# but memcpy's family. The compiler's builtins are in the archive. NM names llvm-nm.
set -euo pipefail
export LC_ALL=C

symbols() { "${NM:-llvm-nm-22}" --quiet --extern-only --just-symbol-name "$@" | grep -v ':$' | sort -u; }

defined=$(symbols --defined-only "$1")
undefined=$(symbols --undefined-only "$1")
grep -qx jitport_platform_set <<<"$defined"
foreign=$(comm -13 <(echo "$defined") <(echo "$undefined") | sed -E '/^(mem(cpy|move|set|cmp)|bcmp|)$/d')
if [[ $foreign ]]; then
  printf '%s needs:\n%s\n' "$1" "$foreign" >&2
  exit 1
fi
