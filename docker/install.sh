#!/bin/sh
# The steps of docker/Dockerfile, as root in the image: install.sh STEP [ARGUMENT...]
set -eu
prefix=/opt/surfrl
venv=$prefix/venv

# A mirror's address may hold a password. Docker writes every build argument into the image's
# history except the proxies', and its classic builder has no secrets. So scripts/images.sh sends
# the mirrors, as NAME=URL words, in the one proxy argument that nothing uses.
set -f
for pair in ${ftp_proxy:-}; do
  case $pair in PYPI_MIRROR=* | TORCH_INDEX=* | DEBIAN_MIRROR=*) export "${pair?}" ;; esac
done
set +f
unset ftp_proxy
export UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_HTTP_TIMEOUT=300
trap 'rm -rf /tmp/.tmp*' EXIT # uv sometimes leaves gigabytes of its temporary cache
[ -z "${PYPI_MIRROR:-}" ] || export UV_DEFAULT_INDEX="$PYPI_MIRROR" PIP_INDEX_URL="$PYPI_MIRROR"

debian() (
  export DEBIAN_FRONTEND=noninteractive
  if [ -n "${DEBIAN_MIRROR:-}" ]; then
    echo "deb $DEBIAN_MIRROR bookworm main" >/tmp/mirror.list
    echo 'Dir::Etc::SourceList "/tmp/mirror.list"; Dir::Etc::SourceParts "-";' >/tmp/apt.conf
    # An image without ca-certificates has only this machine's to go by.
    [ -f "$SSL_CERT_FILE" ] ||
      echo 'Acquire::https::CaInfo "/usr/local/share/ca-certificates/host.crt";' >>/tmp/apt.conf
    export APT_CONFIG=/tmp/apt.conf
  fi
  apt-get update -qq
  apt-get install -qq --yes --no-install-recommends -o Dpkg::Options::=--force-unsafe-io "$@" \
    >/dev/null
  apt-get clean
  rm -rf /var/lib/apt/lists/* /usr/share/man/*/* /usr/share/locale/* /tmp/mirror.list /tmp/apt.conf
)

add() {
  uv pip install --quiet --python $venv "$@"
}

locked() {
  add --no-deps --requirements "$prefix/locks/$1.txt"
}

torch_for_cpu() {
  build="$(grep '^torch==' $prefix/locks/torch.txt)+cpu"
  if [ -n "${TORCH_INDEX:-}" ]; then
    UV_DEFAULT_INDEX=$TORCH_INDEX add --no-deps "$build"
  elif ! add --no-deps "$build" 2>/dev/null &&
    ! UV_HTTP_RETRIES=0 add --no-deps --torch-backend cpu "$build" 2>/dev/null; then
    echo "note: no index offers torch's CPU build, so the images hold the ordinary one, with" \
      "about 3 GB of CUDA downloads. TORCH_INDEX names an index that has the CPU build."
    grep -v '^triton==' $prefix/locks/torch.txt | add --no-deps --requirements -
  fi
  # A third of the image's files, which only a compiler reads.
  rm -rf $venv/lib/python3*/site-packages/torch/include
}

# Engines and torch compile kernels while they run. NVIDIA's wheels hold a whole CUDA toolkit, but
# without the names that a linker looks for.
toolkit() {
  ln -s "$1"/lib/python3*/site-packages/nvidia/cu13 $prefix/cuda
  ln -s lib $prefix/cuda/lib64
  for library in "$prefix"/cuda/lib/*.so.*; do
    [ -e "${library%%.so.*}.so" ] || ln -s "${library##*/}" "${library%%.so.*}.so"
  done
}

step=$1
shift
case $step in
  system)
    debian ca-certificates curl python3-venv
    update-ca-certificates >/dev/null 2>&1
    /usr/bin/python3 -m venv /tmp/pip
    /tmp/pip/bin/pip install --quiet --no-cache-dir --disable-pip-version-check uv==0.13.15
    mv /tmp/pip/bin/uv /usr/local/bin/
    rm -r /tmp/pip
    /usr/bin/python3 -m venv --without-pip $venv
    useradd --uid 10001 --create-home surfrl
    install --directory --owner surfrl /data /home/surfrl/.cache /work
    ;;
  pip) add "$@" ;;
  locked) locked "$1" ;;
  source) add --no-deps --no-build-isolation --prefix "$2" "$1" ;;
  chromium) # Playwright's driver needs libatomic, and private sites bubblewrap
    # shellcheck disable=SC2086
    debian chromium-headless-shell libatomic1 bubblewrap fonts-liberation fonts-noto-cjk \
      fonts-noto-color-emoji $1
    ;;
  models)
    if [ "$DEVICE" = cuda ]; then
      locked torch
      debian g++ libnuma1 python3-dev
    else
      torch_for_cpu
      debian gcc libc6-dev # for surfrl's own kernels
    fi
    locked inference # which holds all that the learner needs
    ;;
  flash-attn)
    [ "$DEVICE" = cuda ] && [ -n "$FLASH_ATTN" ] || exit 0
    # It is compiled against the installed torch, so no lock file can hold it.
    add einops==0.8.1 ninja==1.13.0 wheel==0.45.1 'cuda-toolkit[cccl,crt,nvcc,nvvm]==13.0.*'
    toolkit $venv
    add --no-deps --no-build-isolation "flash-attn==$FLASH_ATTN"
    ;;
  engine)
    [ "$DEVICE" = cuda ] || exit 0
    venv=$prefix/.envs/$ENGINE # the engine pins another torch; the service looks for it here
    /usr/bin/python3 -m venv --without-pip "$venv"
    locked "$ENGINE"
    toolkit "$venv"
    ;;
  *) exit 2 ;;
esac
