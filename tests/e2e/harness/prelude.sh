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

export -f job exits soon on start_family all_alive longer_than all_beat none_beats
