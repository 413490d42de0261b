# shellcheck shell=bash
# The words that every snippet can use, also in a `bash -c` that it starts.
set -euo pipefail

# job COMMAND...: runs it in an allocation of the whole default cluster.
job() { salloc -Q -N2 -n16 "$@"; }

# exits STATUS|failure COMMAND...
exits() {
  local want=$1 got=0
  shift
  "$@" || got=$?
  if [ "$want" = failure ]; then [ $got != 0 ]; else [ $got = "$want" ]; fi ||
    { echo "exit status $got, wanted $want: $*" >&2; return 1; }
}

# soon COMMAND...: it holds within 30 s.
soon() {
  local deadline=$((SECONDS + 30))
  until "$@"; do
    [ $SECONDS -lt $deadline ] || { echo "never held: $*" >&2; return 1; }
    sleep 0.05
  done
}

# on HOST COMMAND...: runs it on head, login, n1, ... of a cluster with separate hosts.
on() { brood cluster --on "$1" -- "${@:2}"; }

# server_of PID: the node server of a rank, which is the one that listens at its PMIx port.
server_of() {
  local port server
  port=$(printf %04X "$(grep -zoP '^PMIX_SERVER_URI4=.*:\K\d+' "/proc/$1/environ" | tr -d '\0')")
  for server in $(pgrep -P "$(ps -o ppid= "$1" | tr -d ' ')" -f 'brood [n]ode'); do
    # shellcheck disable=SC2010 # The names are numbers.
    if ls -l "/proc/$server/fd" | grep -qF "[$(awk "\$2 ~ /:$port\$/ && \$4 == \"0A\" { print \$10 }" "/proc/$1/net/tcp")]"; then
      echo "$server"
    fi
  done
}

# A batch job that outlasts its one family of heartbeats. Sets JOB and STEP; srun's status goes to ./status.
start_family() {
  JOB=$(sbatch --parsable -N2 -n16 -o log --wrap "srun -N1 -n1 $BIN/heartbeat .; echo \$? >status; sleep 300")
  export JOB STEP=$JOB.0
  soon all_alive
}
all_alive() { test -s parent -a -s child0 -a -s child1; }
longer_than() { [ "$(stat -c %s "$2")" -gt "$1" ]; }
all_beat() {
  local file
  for file in parent child0 child1; do soon longer_than "$(stat -c %s $file)" $file || return; done
}
none_beats() {
  local before
  before=$(stat -c %s parent child0 child1)
  sleep 0.3
  [ "$(stat -c %s parent child0 child1)" = "$before" ]
}

export -f job exits soon on server_of start_family all_alive longer_than all_beat none_beats
