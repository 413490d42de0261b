"""`brood stacks` under Yama, which Debian's kernel has and Ubuntu turns on."""

import pytest

# Rank 1 is a wrapper's child. No other process of the user's may open the memory of either.
JOB = """
    scope() {{ as_admin sh -pc "echo $1 >/proc/sys/kernel/yama/ptrace_scope"; }}
    scope {scope}
    trap 'scope 0' EXIT
    printf '%s\\n' '#!/bin/bash' '[ $PMI_RANK = 0 ] && exec "$@"' '"$@"' exit >wrapper
    chmod +x wrapper
    mkfifo gate
    inspect() {{
        {start} ./wrapper rank 'echo $$ >pid$PMI_RANK; fence; only 0 touch up; read -r <>gate' &
        exec 9<>gate
        until test -e up; do kill -0 $!; sleep 0.2; done
        brood stacks
        for pid in $(cat pid0 pid1); do exits failure sh -c ": </proc/$pid/mem" 2>/dev/null; done
        printf '\\n\\n' >&9
        wait $!
    }}
    export -f inspect
    BROOD_PMI=fd salloc -Q -N1 -n2 bash -ec inspect
"""


def by_rank(done):
    """The lines of each rank's group."""
    groups = {}
    for line in done.lines:
        if not line.startswith(" "):
            lines = []
            groups |= dict.fromkeys(line.split()[2].split("-"), lines)
        lines.append(line.strip())
    return ["\n".join(groups[rank]) for rank in "01"]


@pytest.mark.parametrize("start", ["srun", "brood run"])
def test_only_brood_may_read_the_ranks_and_only_srun_puts_a_wrappers_child_out_of_reach(sh, start):
    task, child = by_rank(sh(JOB.format(scope=1, start=start)))
    assert "execute_command" in task
    if start == "srun":
        assert "have the wrapper `exec` its program, or use `brood run`" in child
    else:
        assert "execute_command" in child


def test_a_site_that_forbids_tracing_is_named(sh):
    for group in by_rank(sh(JOB.format(scope=2, start="brood run"))):
        assert "this site forbids tracing (kernel.yama.ptrace_scope=2)" in group
