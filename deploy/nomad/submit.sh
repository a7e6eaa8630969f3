#!/usr/bin/env bash
# Submits the five jobs, each once those that it calls are healthy. Arguments, such as -var-file,
# go to `nomad job run`. SERVICE=NAME submits one alone.
set -euo pipefail

if [[ -z ${SURFRL_TOKEN:-} ]]; then
  echo "error: set SURFRL_TOKEN to a secret that the services and their clients will share." >&2
  exit 2
fi

# Each job gets only the variables that it uses, and none passes through an argument.
variables() {
  local name names=(SURFRL_TOKEN OTEL_EXPORTER_OTLP_ENDPOINT) items='' value
  case $1 in
    coordinator) names+=(HF_TOKEN GEMINI_API_KEY OPENAI_API_KEY WANDB_API_KEY CPU_CLUSTER_TOKEN) ;;
    inference | learner) names+=(HF_TOKEN NCCL_SOCKET_IFNAME GLOO_SOCKET_IFNAME) ;;
    checkpoints) names+=(AWS_{ACCESS_KEY_ID,SECRET_ACCESS_KEY,SESSION_TOKEN,ENDPOINT_URL,REGION}) ;;
  esac
  for name in "${names[@]}"; do
    value=$(printenv "$name" | tr -d '[:cntrl:]' | sed 's/["\\]/\\&/g' || true)
    [[ -z $value ]] || items+="${items:+,}\"$name\":\"$value\""
  done
  printf '{"Items":{%s}}\n' "$items"
}

for service in ${SERVICE:-checkpoints browsers inference learner coordinator}; do
  variables "$service" | nomad var put -force -in json -out none "nomad/jobs/surfrl-$service" -
  nomad job run -var "service=$service" "$@" "$(dirname "$0")/service.nomad.hcl"
done
