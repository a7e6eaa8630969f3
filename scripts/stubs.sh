#!/bin/sh
# Writes the Python stubs of protos/ under the given source root (default: libs).
set -eu
out=${1:-libs}
PATH="$PWD/.venv/bin:$PATH"
python -m grpc_tools.protoc -I protos --python_out="$out" --grpc_python_out="$out" \
  --mypy_out=quiet:"$out" --mypy_grpc_out=quiet:"$out" protos/surfrl/v1/*.proto
echo '"""Generated from protos/ by `make stubs`."""' > "$out/surfrl/v1/__init__.py"
