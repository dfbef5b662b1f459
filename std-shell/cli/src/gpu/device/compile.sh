#!/bin/sh
# Prints the PTX of check.c. check.ptx keeps it, so that building jitport needs no clang.
cd "$(dirname "$0")" || exit
exec "${CLANG:-clang-22}" -std=gnu23 -Os -Wall -Werror -ffreestanding -fno-verbose-asm \
  --target=nvptx64-nvidia-cuda -march=sm_70 --cuda-feature=+ptx63 -S check.c -o -
