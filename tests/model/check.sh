#!/usr/bin/env bash
# Searches every state of a model. Usage: check.sh holds|fails MODEL [-DNAME[=VALUE]]...
# "fails" is for a model with a safeguard taken out: it must break an assertion.
set -euo pipefail
expected=$1
model=$(realpath "$2")
shift 2

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp "$model" model.pml

# A violation is found sooner than the optimizer finishes.
if [[ $expected == holds ]]; then optimize=-O1; else optimize=-O0; fi
spin "$@" -a model.pml
# Partial order reduction is not sound with "provided", which is how a process dies.
"${CC:-cc}" "$optimize" -w -DSAFETY -DNOREDUCE -DNOFAIR -DMEMLIM=1024 -o pan pan.c
./pan -n -m100000 -w23 | tee report

if [[ $expected == fails ]]; then
  grep -q '^pan:1: assertion violated' report
  exit
fi
if [[ -e model.pml.trail ]]; then spin "$@" -t -p model.pml; fi
grep -q 'errors: 0$' report
# The search also reports no errors when it ran out of depth or memory.
! grep -Eq 'Search not completed|depth too small|MEMLIM bound|out of memory' report
