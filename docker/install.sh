#!/bin/sh
# Makes one service's environment in PREFIX/venv, from the repository's root. It needs uv.
#   install.sh locked PREFIX SERVICE cpu|cuda    what the lock files name
#   install.sh project PREFIX                    surfrl itself, apart, so that the rest stays cached
# TORCH_INDEX, ENGINE and FLASH_ATTN are the Dockerfile's build arguments.
set -eu
step=$1 prefix=$2

add() {
  uv pip install --no-deps --python "$prefix/venv" "$@"
}

if [ "$step" = project ]; then
  add .
  exec uv pip check --python "$prefix/venv"
fi

service=$3 device=$4
lock=locks/$service-$device.txt
[ -f "$lock" ] || lock=locks/$service.txt
uv venv --no-project --no-python-downloads --python python3 "$prefix/venv"

if [ "$device" = cpu ] && torch=$(grep '^torch==' "$lock"); then
  # The default index has only the CUDA build.
  if [ -n "${TORCH_INDEX:-}" ]; then
    add --default-index "$TORCH_INDEX" "$torch"
  else
    add --torch-backend cpu "$torch"
  fi
fi
add --requirements "$lock"

if [ "$service-$device" = inference-cuda ]; then
  # The engine pins another torch. The service looks for it here.
  engine=$prefix/.envs/$ENGINE
  uv venv --no-project --no-python-downloads --python python3 "$engine"
  uv pip install --no-deps --python "$engine" --requirements "locks/$ENGINE.txt"
fi
if [ "$service-$device" = learner-cuda ] && [ -n "$FLASH_ATTN" ]; then
  # It is compiled against the installed torch, so no lock file can hold it.
  add einops==0.8.1 ninja==1.13.0 wheel==0.45.1
  PATH=$prefix/venv/bin:$PATH
  add --no-build-isolation "flash-attn==$FLASH_ATTN"
fi
