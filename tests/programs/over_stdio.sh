#!/usr/bin/env bash
# Stands in for ssh: gives $EXECUTOR the controller's pipes as its standard input and output.
IFS=, read -r input output <<<"${1#filedescs=}"
exec "$EXECUTOR" stdio <&"$input" >&"$output"
