#!/usr/bin/env bash
# scripts/compose.sh up|down|logs: what the Makefile's targets of those names do.
# Its variables, such as RECIPE and SERVICE, are in docs/deploy.md.
set -euo pipefail
caller=$PWD
cd "$(dirname "$0")/../deploy/compose"

fail() {
  echo "error: $1" >&2
  exit "${2:-1}"
}

# The lines of .env, without what editors add.
lines() {
  [[ ! -f .env ]] || awk '{ sub(/\r$/, ""); gsub(/\r/, "\n"); print }' .env |
    sed -E $'1s/^\xef\xbb\xbf//; s/^[[:space:]]*(export +)?([A-Za-z0-9_]+) *= */\\2=/'
}

saved() {
  lines | sed -n "s/^$1=//p" | sed -E "\$!d; s/^('([^']*)'|\"([^\"]*)\"|([^'\" ]*)).*/\2\3\4/"
}

# Other lines of .env, such as the user's keys, are kept.
save() {
  export "$1=$2"
  (
    umask 077
    {
      lines | sed "/^$1=/d"
      printf "%s='%s'\n" "$1" "$2"
    } >.env.new
  )
  mv .env.new .env
}

# choose NAME DEFAULT PATTERN FIX: the caller's value, or else the last one, or else the default.
choose() {
  local value
  value=${!1-$(saved "SURFRL_$1")}
  value=${value:-$2}
  [[ $value =~ ^($3)$ && $value != *[$'\n'\']* ]] || fail "$1 is '$value'. $4" 2
  printf -v "$1" %s "$value"
}

count_gpus() {
  gpus=$(nvidia-smi -L 2>/dev/null | grep -c '^GPU ' || true)
  if ((gpus)) && [[ $(docker info 2>/dev/null) != *nvidia* && ${DEVICE:-} != gpu ]]; then
    echo "Docker cannot use this machine's GPUs without the NVIDIA Container Toolkit." >&2
    gpus=0
  fi
}

choose_all() {
  local name stem default=cpu
  count_gpus
  ((gpus == 0)) || default=gpu
  DEVICE=${DEVICE:-$default}
  choose DEVICE cpu 'cpu|gpu' "Write cpu or gpu."
  if [[ ${FILES:-} ]]; then
    FILES=$(cd "$caller" && cd "$FILES" 2>/dev/null && pwd) || fail "FILES must be a folder." 2
  fi
  choose FILES "$(cd ../.. && pwd)/examples" '[^:]+' "Use a folder without : or ' in its path."
  [[ -z ${RECIPE:-} ]] || RUN=${RUN:-}
  choose RECIPE miniwob '[A-Za-z0-9_][A-Za-z0-9_./-]*' "Name a recipe, or a file inside FILES."
  [[ -f ../../libs/surfrl/config/recipes/$RECIPE.yaml || -f $FILES/$RECIPE ]] ||
    fail "'$RECIPE' is neither a recipe nor a file in $FILES. Give its folder as FILES." 2
  stem=${RECIPE##*/}
  choose RUN "${stem%.*}" '[A-Za-z0-9_][A-Za-z0-9_.-]*' "Use letters, digits, _, . and -."
  choose SETTINGS '' '.*' "Write key=value pairs on one line, and quote with \" only."
  choose OBSERVE 0 '0|1' "Write 0 or 1."
  for name in INFERENCE BROWSERS RANKS TENSOR_PARALLEL; do
    choose $name 1 '[1-9][0-9]?' "Write a number from 1 to 99."
  done
  needed=$((RANKS + INFERENCE * TENSOR_PARALLEL))
  if [[ $DEVICE == gpu ]] && ((needed > gpus && !(gpus == 1 && needed == 2))); then
    fail "this needs $needed GPUs, and there are $gpus. Lower RANKS or INFERENCE, or set DEVICE=cpu." 2
  fi
}

# reserve FIRST COUNT. With one GPU, the learner and inference share it.
reserve() {
  local index ids=
  for ((index = $1; index < $1 + $2; index++)); do ids+="${ids:+, }\"$((index % gpus))\""; done
  echo "    deploy: {resources: {reservations: {devices: !override"
  echo "      [{driver: nvidia, device_ids: [$ids], capabilities: [gpu]}]}}}"
}

replica() {
  echo "  $1-$2:"
  echo "    extends: {file: compose.yaml, service: $1}"
  echo "    build: !reset null"
  echo "    pull_policy: never"
  echo "    ports: !reset []"
}

# Each replica is a service, as the coordinator needs its address and Docker its GPUs.
write_replicas() {
  local number inference='' browsers=''
  {
    echo "# Written anew by every make up."
    echo "services:"
    echo "  coordinator: {}"
    if [[ $DEVICE == gpu ]]; then
      echo "  learner-gpu:" && reserve 0 "$RANKS"
      echo "  inference-gpu:" && reserve "$RANKS" "$TENSOR_PARALLEL"
    fi
    for ((number = 2; number <= INFERENCE; number++)); do
      replica "inference-$DEVICE" $number
      [[ $DEVICE == cpu ]] || reserve $((RANKS + (number - 1) * TENSOR_PARALLEL)) "$TENSOR_PARALLEL"
      inference+=,inference-$DEVICE-$number:7102
    done
    for ((number = 2; number <= BROWSERS; number++)); do
      replica browsers $number
      browsers+=,browsers-$number:7105
    done
  } >compose.override.yaml
  save SURFRL_MORE_INFERENCE "$inference"
  save SURFRL_MORE_BROWSERS "$browsers"
}

save_all() {
  local name token profiles=$DEVICE collector=http://collector:4317 endpoint
  token=${SURFRL_TOKEN:-$(saved SURFRL_TOKEN)}
  [[ $token != *[$'\n'\']* ]] || fail "SURFRL_TOKEN may hold no ' and no line break." 2
  save SURFRL_TOKEN "${token:-$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')}"
  for name in DEVICE FILES RECIPE RUN SETTINGS OBSERVE INFERENCE BROWSERS RANKS TENSOR_PARALLEL; do
    save "SURFRL_$name" "${!name}"
  done
  endpoint=${OTEL_EXPORTER_OTLP_ENDPOINT-$(saved OTEL_EXPORTER_OTLP_ENDPOINT)}
  [[ $endpoint != "$collector" ]] || endpoint=
  if ((OBSERVE)); then profiles+=,observability endpoint=$collector; fi
  save COMPOSE_PROFILES "$profiles"
  save OTEL_EXPORTER_OTLP_ENDPOINT "$endpoint"
}

start() {
  docker compose up --detach --wait --remove-orphans "$@" && return
  docker compose logs --tail 5 "$@" >&2
  fail "a service did not become healthy; the last lines are above. For more: make logs"
}

# The compose services that SERVICE stands for.
select_services() {
  local name
  services=()
  [[ ${SERVICE:-} ]] || return 0
  for name in $(docker compose config --services); do
    if [[ $name == "$SERVICE" || $name == "$SERVICE"-* ]]; then services+=("$name"); fi
  done
  [[ $SERVICE != viewer ]] || services=(viewer)
  ((${#services[@]})) ||
    fail "SERVICE is '$SERVICE'. Write coordinator, inference, learner, checkpoints or browsers." 2
}

up() {
  local other=gpu
  choose_all
  save_all
  write_replicas
  select_services
  echo "Starting $RECIPE${SETTINGS:+ with $SETTINGS} on the $DEVICE profile."
  docker compose build ${services[@]+"${services[@]}"}
  if [[ ${SERVICE:-} ]]; then
    start "${services[@]}"
    return
  fi
  [[ $DEVICE == cpu ]] || other=cpu
  docker compose rm --stop --force "inference-$other" "learner-$other" >/dev/null # the same ports
  start
  docker compose exec -T coordinator surfrl run start 127.0.0.1:7101
  start viewer
  echo "Watch:     http://127.0.0.1:7100 (any name, and the token as password)"
  echo "Follow:    cd deploy/compose && docker compose exec coordinator surfrl run follow 127.0.0.1:7101"
  ((OBSERVE == 0)) || printf '%s\n' "Dashboard: http://127.0.0.1:3000" "Traces:    http://127.0.0.1:16686"
  echo "The token is in deploy/compose/.env. make down stops everything and keeps the run."
}

[[ $# == 1 && $1 =~ ^(up|down|logs)$ ]] || fail "usage: scripts/compose.sh up|down|logs" 2
instead="To train without Docker, run: make demo"
command -v docker >/dev/null || fail "Docker is not installed. $instead"
docker compose version >/dev/null 2>&1 || fail "Docker lacks its compose plugin. $instead"
docker info >/dev/null 2>&1 || fail "Docker's engine does not answer; start it. $instead"
[[ $1 == up || -f .env ]] || fail "nothing has been started here. Run: make up"
if [[ -f .env ]] && IFS= read -r -d '' <.env; then # it holds a NUL
  fail "deploy/compose/.env is not UTF-8. Save it as UTF-8." 2
fi

case $1 in
  up) up ;;
  down)
    select_services
    docker compose --profile '*' down --remove-orphans ${services[@]+"${services[@]}"}
    ;;
  logs)
    select_services
    docker compose logs --follow --tail 100 ${services[@]+"${services[@]}"}
    ;;
esac
