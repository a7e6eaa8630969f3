#!/bin/sh
# Lints the protos, refuses changes that break the last release's, and finds stale stubs.
set -eu
.venv/bin/buf lint
.venv/bin/buf breaking --against protos/released.binpb
fresh=$(mktemp -d)
trap 'rm -rf "$fresh"' EXIT
scripts/stubs.sh "$fresh"
diff -r -q -x __pycache__ "$fresh/surfrl/v1" libs/surfrl/v1 ||
  { echo "The stubs are stale. Run: make stubs" >&2; exit 1; }
