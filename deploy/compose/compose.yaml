# `make up` drives this file. It keeps the variables in .env, and further replicas and the choice
# of GPUs in compose.override.yaml, so plain `docker compose` works in this folder afterwards.
name: surfrl

x-container: &container
  restart: unless-stopped
  logging:
    driver: local # which rotates

x-environment: &environment
  SURFRL_TOKEN: ${SURFRL_TOKEN:?run make up, which makes a token}
  OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-}

x-files: &files ${SURFRL_FILES:-../../examples}:/work:ro

x-build: &build
  context: ../..
  dockerfile: docker/Dockerfile

x-service: &service
  <<: *container
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s

x-model: &model
  <<: *service
  environment:
    <<: *environment
    HF_TOKEN:
  volumes: [*files, "cache:/home/surfrl/.cache"]
  shm_size: 16gb # NCCL; a limit, not a reservation
  ulimits:
    memlock: -1

x-inference: &inference
  <<: *model
  ports: ["127.0.0.1:7102:7102"]
  command: >-
    serve inference --port 7102 --config ${SURFRL_RECIPE:-miniwob} ${SURFRL_SETTINGS:-}
    rpc.host=0.0.0.0 services.checkpoints=checkpoints:7104
    inference.tensor_parallel=${SURFRL_TENSOR_PARALLEL:-1}

x-learner: &learner
  <<: *model
  ports: ["127.0.0.1:7103:7103"]
  command: >-
    serve learner --port 7103 --config ${SURFRL_RECIPE:-miniwob} ${SURFRL_SETTINGS:-}
    rpc.host=0.0.0.0 services.checkpoints=checkpoints:7104 learner.ranks=${SURFRL_RANKS:-1}

x-gpu: &gpu
  profiles: [gpu]
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

services:
  coordinator:
    <<: *service
    image: surfrl-coordinator:cpu
    build: {<<: *build, target: coordinator}
    ports: ["127.0.0.1:7101:7101"]
    command: >-
      serve coordinator --port 7101 --config ${SURFRL_RECIPE:-miniwob}
      checkpoints.url=/data/store ${SURFRL_SETTINGS:-}
      rpc.host=0.0.0.0 run.dir=/data/runs/${SURFRL_RUN:-miniwob}
      services.checkpoints=checkpoints:7104 services.learner=learner-${SURFRL_DEVICE:-cpu}:7103
      services.inference=inference-${SURFRL_DEVICE:-cpu}:7102${SURFRL_MORE_INFERENCE:-}
      services.browsers=browsers:7105${SURFRL_MORE_BROWSERS:-}
    environment:
      <<: *environment
      HF_TOKEN:
      GEMINI_API_KEY:
      OPENAI_API_KEY:
      WANDB_API_KEY:
      CPU_CLUSTER_TOKEN:
    volumes: [*files, "data:/data", "cache:/home/surfrl/.cache"]

  inference-cpu:
    <<: *inference
    profiles: [cpu]
    image: surfrl-inference:cpu
    build: {<<: *build, target: inference, args: [TORCH_INDEX]}

  inference-gpu:
    <<: [*inference, *gpu]
    image: surfrl-inference:cuda
    build: {<<: *build, target: inference, args: [DEVICE=cuda, ENGINE]}

  learner-cpu:
    <<: *learner
    profiles: [cpu]
    image: surfrl-learner:cpu
    build: {<<: *build, target: learner, args: [TORCH_INDEX]}

  learner-gpu:
    <<: [*learner, *gpu]
    image: surfrl-learner:cuda
    build: {<<: *build, target: learner, args: [DEVICE=cuda, FLASH_ATTN, MAX_JOBS]}

  checkpoints:
    <<: *service
    image: surfrl-checkpoints:cpu
    build: {<<: *build, target: checkpoints}
    ports: ["127.0.0.1:7104:7104"]
    command: >-
      serve checkpoints --port 7104 --config ${SURFRL_RECIPE:-miniwob}
      checkpoints.url=/data/store ${SURFRL_SETTINGS:-} rpc.host=0.0.0.0
    environment:
      <<: *environment
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
      AWS_SESSION_TOKEN:
      AWS_ENDPOINT_URL:
      AWS_REGION:
    volumes: [*files, "data:/data"]

  browsers:
    <<: *service
    image: surfrl-browsers:cpu
    build: {<<: *build, target: browsers}
    ports: ["127.0.0.1:7105:7105"]
    command: >-
      serve browsers --port 7105 --config ${SURFRL_RECIPE:-miniwob} ${SURFRL_SETTINGS:-}
      rpc.host=0.0.0.0 services.checkpoints=checkpoints:7104
    environment: *environment
    volumes: [*files]
    shm_size: 2gb # Chromium

  viewer:
    <<: *service
    profiles: [viewer] # started once there is a run to show
    image: surfrl-coordinator:cpu
    pull_policy: never
    ports: ["127.0.0.1:7100:7100"]
    command: >-
      view /data/runs/${SURFRL_RUN:-miniwob} --port 7100 --no-open
      rpc.host=0.0.0.0 services.checkpoints=checkpoints:7104
    environment: *environment
    volumes: ["data:/data"]
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 7100))"]

  collector:
    <<: *container
    profiles: [observability]
    image: otel/opentelemetry-collector-contrib:0.135.0
    volumes: ["../observability/collector.yaml:/etc/otelcol-contrib/config.yaml:ro"]

  jaeger:
    <<: *container
    profiles: [observability]
    image: jaegertracing/all-in-one:1.73.0
    command: --memory.max-traces=50000
    ports: ["127.0.0.1:16686:16686"]

  prometheus:
    <<: *container
    profiles: [observability]
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ../observability/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus

  grafana:
    <<: *container
    profiles: [observability]
    image: grafana/grafana:12.1.1
    ports: ["127.0.0.1:3000:3000"]
    environment: # read-only, without accounts
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboard.json
    volumes:
      - ../observability/datasources.yaml:/etc/grafana/provisioning/datasources/surfrl.yaml:ro
      - ../observability/dashboard.json:/etc/grafana/dashboard.json:ro

volumes:
  data: # runs, weights and screenshots
  cache: # downloaded models and compiled kernels
  prometheus:
