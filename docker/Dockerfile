# One target for each service, built from the repository's root:
#   docker build -f docker/Dockerfile --target learner --build-arg DEVICE=cuda .
ARG DEVICE=cpu

FROM python:3.11-slim-bookworm AS base-cpu

# The devel variant, as the engines and FlexAttention compile kernels while they run.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS base-cuda
# Ubuntu withdraws superseded versions, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libnuma1 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

# hadolint ignore=DL3006
FROM base-${DEVICE} AS base

FROM base AS installer
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install --no-cache-dir uv==0.13.15
ENV PATH=/opt/uv/bin:$PATH UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
WORKDIR /src
COPY docker/install.sh docker/
COPY locks locks
ARG DEVICE
# A mirror with CPU builds of torch. Empty for PyTorch's own index.
ARG TORCH_INDEX=""
# For inference with CUDA: sglang, which brings FlashInfer, or vllm.
ARG ENGINE=sglang
# For the learner with CUDA. Empty skips the long compilation, and leaves FlexAttention.
ARG FLASH_ATTN=2.8.3.post2
ARG MAX_JOBS=4

FROM base AS runtime
RUN useradd --uid 10001 --create-home surfrl \
    && install --directory --owner surfrl /data /home/surfrl/.cache /work
ENV PATH=/opt/surfrl/venv/bin:$PATH PYTHONUNBUFFERED=1 GRPC_VERBOSITY=ERROR
WORKDIR /work
# A service listens only once it is ready, which can take a model download.
HEALTHCHECK --interval=15s --timeout=20s --start-period=30m \
    CMD ["sh", "-c", "surfrl health 127.0.0.1:$PORT"]
ENTRYPOINT ["surfrl"]

FROM installer AS build-coordinator
RUN docker/install.sh locked /opt/surfrl coordinator "$DEVICE"
COPY . .
RUN docker/install.sh project /opt/surfrl

FROM runtime AS coordinator
COPY --from=build-coordinator /opt/surfrl /opt/surfrl
ENV PORT=7101
USER 10001
CMD ["serve", "coordinator", "--port", "7101", "rpc.host=0.0.0.0"]

FROM installer AS build-inference
RUN docker/install.sh locked /opt/surfrl inference "$DEVICE"
COPY . .
RUN docker/install.sh project /opt/surfrl

FROM runtime AS inference
COPY --from=build-inference /opt/surfrl /opt/surfrl
ENV PORT=7102
USER 10001
CMD ["serve", "inference", "--port", "7102", "rpc.host=0.0.0.0"]

FROM installer AS build-learner
RUN docker/install.sh locked /opt/surfrl learner "$DEVICE"
COPY . .
RUN docker/install.sh project /opt/surfrl

FROM runtime AS learner
COPY --from=build-learner /opt/surfrl /opt/surfrl
ENV PORT=7103
USER 10001
CMD ["serve", "learner", "--port", "7103", "rpc.host=0.0.0.0"]

FROM installer AS build-checkpoints
RUN docker/install.sh locked /opt/surfrl checkpoints "$DEVICE"
COPY . .
RUN docker/install.sh project /opt/surfrl

FROM runtime AS checkpoints
COPY --from=build-checkpoints /opt/surfrl /opt/surfrl
ENV PORT=7104
USER 10001
CMD ["serve", "checkpoints", "--port", "7104", "rpc.host=0.0.0.0"]

FROM installer AS build-browsers
RUN docker/install.sh locked /opt/surfrl browsers "$DEVICE"
COPY . .
RUN docker/install.sh project /opt/surfrl

FROM runtime AS browsers
COPY --from=build-browsers /opt/surfrl /opt/surfrl
ENV PLAYWRIGHT_BROWSERS_PATH=/opt/playwright
RUN playwright install --with-deps --only-shell chromium && rm -rf /var/lib/apt/lists/*
ENV PORT=7105
USER 10001
CMD ["serve", "browsers", "--port", "7105", "rpc.host=0.0.0.0"]
