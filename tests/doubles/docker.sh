#!/bin/sh
# Stands in for the docker client. What needs no engine goes to the real compose; the rest is only
# written down, after the real compose has accepted the project. FAILING is a call that fails.
printf '%s\n' "$*" >>"$CALLS"
case "$*" in
  "${FAILING:-nothing}"*) exit 1 ;;
  info) echo " Runtimes: ${RUNTIMES:-runc}" ;;
  "compose version" | "compose config"*) shift && exec "$REAL_COMPOSE" "$@" ;;
  compose*) exec "$REAL_COMPOSE" config --quiet ;;
  *) exit 125 ;;
esac
