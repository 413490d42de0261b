"""Where children are placed and what they are given, seen through the raw client."""

import os
import textwrap
from collections import Counter

import pytest

from harness import launchers
from release import RELEASE

WHERE = "echo $PMI_RANK $(hostname)"


def spawn(sh, code, launch="job srun -N1 -n1 -w n1"):
    """Runs `code` in a parent that has `pmi`, and returns the sorted output of the quiet family."""
    sh.client(f"WHERE = {WHERE!r}\npmi = connect()\n{textwrap.dedent(code)}\npmi.finalize()")
    done = sh(f"{launch} ./client")
    assert done.err == ""
    return sorted(done.lines)


def hosts(lines):
    return [line.split()[1] for line in lines]


@launchers
def test_arguments_and_preput_values_arrive_byte_for_byte(sh, both_pmis):
    code = r"""
        texts = ["", " two  words ", "it's \"so\"", "%t%o", "#x", "a;b;;c", "k=v", "\\", "$HOME*", ":", "--ntasks"]
        texts += [os.fsdecode(b"\xff\xc3\xa9\t\r"), "x" * 20000, *map(str, range(200))]
        texts += ["two\nlines\n"] * isinstance(pmi, Pmi2)
        preput = {"first": "tag#0$addr#7F$", "second": "x y=z;w\\", "third": os.fsdecode(b"\xff\xfe")}
        if CHILD:
            assert list(map(os.fsencode, sys.argv[1:])) == list(map(os.fsencode, texts))
            assert {key: pmi.get(key) for key in preput} == preput
            say("ok")
        else:
            assert pmi.spawn(Command(SELF, *texts), Command(SELF, *texts, host="n2"), **preput)
    """
    assert spawn(sh, code) == ["ok", "ok"]


@launchers
def test_a_child_has_a_world_and_a_store_of_its_own(sh, both_pmis):
    code = """
        if CHILD:
            assert pmi.job != sys.argv[1] and pmi.get("secret") is None
            assert isinstance(pmi, Pmi1) or pmi.welcome["spawner-jobid"] == sys.argv[1]
            pmi.fence()
            say(RANK, SIZE, pmi.appnum)
        else:
            pmi.put("secret", "1")
            pmi.fence()
            assert pmi.spawn(Command(SELF, pmi.job, n=2), Command(SELF, pmi.job))
    """
    assert spawn(sh, code) == ["0 3 0", "1 3 0", "2 3 1"]


@launchers
def test_each_command_has_its_own_host_directory_path_and_environment(sh):
    for name in ("a", "b"):
        sh.write(f"{name}/tool", f'#!/bin/sh\necho $PMI_RANK {name} $(hostname) $(pwd -P) "$X" "$Y"')
    sh.write("hostfile", "n1\n")
    code = r"""
        assert pmi.spawn(
            Command("tool", path=os.path.abspath("a"), host="n2", wdir="/usr", env="X=1 2\nY=a=b"),
            Command("tool", path="/nonexistent:b", hostfile="hostfile", wdir="a", env="X=3"),
            Command("./a/tool", hosts="n2"),
        )
    """
    assert spawn(sh, code) == ["0 a n2 /usr 1 2 a=b", f"1 b n1 {sh.dir}/a 3 ", f"2 a n2 {sh.dir}  "]


@pytest.mark.parametrize("key", ["host='n2:2,n1'", "hosts='n2,n2,n1'", "hostfile='hostfile'"])
def test_a_list_of_hosts_is_followed_rank_by_rank(sh, key):
    sh.write("hostfile", "n2 slots=2\nn1\n")
    assert hosts(spawn(sh, f"assert pmi.spawn(shell(WHERE, n=3, {key}))")) == ["n2", "n2", "n1"]


def test_unknown_keys_are_ignored_quietly(sh, both_pmis):
    assert spawn(sh, "assert pmi.spawn(shell('echo ok', arch='vax', colour='blue', file='/nonexistent'))") == ["ok"]


FOUR_SLOTS = "salloc -Q -N2 --ntasks-per-node=2 srun -N1 -n2 -w n1"


@launchers
def test_free_slots_are_used_first_and_then_the_least_loaded_nodes(sh):
    placed = "assert RANK or pmi.spawn(shell(WHERE, n={})); pmi.fence()"
    assert hosts(spawn(sh, placed.format(2), FOUR_SLOTS)) == ["n2", "n2"]
    assert Counter(hosts(spawn(sh, placed.format(6), FOUR_SLOTS))) == {"n1": 2, "n2": 4}


@launchers
def test_without_oversubscription_a_spawn_needs_free_slots_which_return(sh):
    sh.client("""
        pmi = connect()
        if RANK == 0:
            assert pmi.spawn(shell("until [ -e stop ]; do sleep 0.05; done", n=2))
            assert not pmi.spawn(shell("echo too many"))
            touch("stop")
            assert pmi.spawn(shell("echo ok", n=2))
        pmi.fence()
        pmi.finalize()
    """)
    done = sh(f"BROOD_OVERSUBSCRIBE=0 {FOUR_SLOTS} ./client")
    assert done.lines == ["ok", "ok"]
    done.complained("BROOD_OVERSUBSCRIBE")


@pytest.mark.parametrize("oversubscribe, soft, size", [(0, "1:5", 2), (0, "1,4,5", 1), (1, "1:5", 5), (1, "1:3", 3)])
def test_soft_gives_the_largest_allowed_size_that_fits(sh, oversubscribe, soft, size):
    code = f"assert RANK or pmi.spawn(shell('echo $PMI_SIZE', n=5, soft={soft!r})); pmi.fence()"
    assert spawn(sh, code, f"BROOD_OVERSUBSCRIBE={oversubscribe} {FOUR_SLOTS}") == [str(size)] * size


@launchers
def test_children_get_the_parent_s_environment_and_directory(sh):
    code = """assert pmi.spawn(shell('echo "$OF_SRUN" "$OF_RANK" $(pwd -P)', host="n2"))"""
    launch = "mkdir sub; ln -s ../client sub; OF_SRUN='a  b' job srun -N1 -n1 env -C sub OF_RANK=c"
    assert spawn(sh, code, launch) == [f"a  b c {sh.dir}/sub"]


@launchers
def test_children_get_a_true_slurm_environment_of_their_own(sh):
    code = """
        show = "echo $PMI_RANK $SLURM_PROCID $SLURM_LOCALID $SLURM_NTASKS $SLURM_STEP_ID $SLURM_STEP_NODELIST"
        assert RANK or pmi.spawn(shell(show + " $SLURMD_NODENAME $SLURM_JOB_NUM_NODES", n=3, host="n2"))
        pmi.fence()
    """
    assert spawn(sh, code, "job srun -N1 -n2 -w n1") == [f"{rank} {rank} {rank} 3 1 n2 n2 2" for rank in range(3)]


CPU_REQUESTS = [("", "-c2")]
if RELEASE >= (23, 11):
    CPU_REQUESTS += [("", "--tres-per-task=cpu:2"), ("-c4", "-c2"), ("--tres-per-task=cpu:4", "-c2")]


@pytest.mark.parametrize("job, step", CPU_REQUESTS)
@launchers
def test_children_inherit_the_cpus_per_task_and_slots_are_counted_by_them(sh, job, step):
    code = "say(pmi.universe()); assert pmi.spawn(shell('echo $SLURM_CPUS_PER_TASK', n=2))"
    allocation = f"salloc -Q -N2 -n{4 if job else 16} {job}"
    assert spawn(sh, code, f"{allocation} srun -N1 -n1 {step}") == ["2", "2", "4" if job else "8"]


@pytest.mark.cluster(cpus=os.cpu_count(), conf=["TaskPlugin=task/affinity"])
@launchers
def test_children_are_bound_afresh(sh):
    code = """
        say("child" if CHILD else "parent", *sorted(os.sched_getaffinity(0)))
        assert CHILD or pmi.spawn(Command(SELF, n=2, host="n2"))
    """
    *children, parent = spawn(sh, code, "salloc -Q -N2 --exclusive srun -N1 -n1 -w n1 --cpu-bind=map_cpu:0")
    assert parent == "parent 0"
    assert len({cpu for line in children for cpu in line.split()[1:]}) > 1


def test_squeue_shows_the_child_under_its_program_s_name(sh):
    sh.write("bin/solver", '#!/bin/sh\nsqueue -h -o %j --steps="$SLURM_JOB_ID.$SLURM_STEP_ID"')
    assert spawn(sh, "assert pmi.spawn(Command('bin/solver'))") == ["solver"]


@pytest.mark.parametrize(
    "launch, size",
    [("job srun -N1 -n1", 16), ("srun -n1", 1), ("BROOD_UNIVERSE_SIZE=40 job srun -N1 -n1", 40)],
    ids=["allocation", "bare", "overridden"],
)
@launchers
def test_parent_and_child_see_the_same_universe(sh, launch, size):
    code = """
        say(pmi.universe())
        assert CHILD or pmi.spawn(Command(SELF, env="VERSION=1"))
    """
    assert spawn(sh, code, launch) == [str(size)] * 2
