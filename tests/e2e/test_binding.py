"""The cores and GPUs of children. tests/logic/binding.rs has larger nodes, and tests/guest has cgroups."""

import json
import os

import pytest

from harness import launchers

CPUS = sorted(os.sched_getaffinity(0))
bound = pytest.mark.cluster(cpus=len(CPUS), conf=["TaskPlugin=task/affinity"])
with_gpus = pytest.mark.cluster(gpus=4)

# `start` spawns children that each write where they run to a file, and hold that until told to end.
FAMILY = """
    def place():
        return ",".join(map(str, sorted(os.sched_getaffinity(0)))) if CORES else os.environ["CUDA_VISIBLE_DEVICES"]

    def start(name, n=1, **info):
        assert pmi.spawn(Command(SELF, name, n=n, **info))
        until(lambda: all(os.path.islink(f"{name}{rank}") for rank in range(n)))
        say(name, *(os.readlink(f"{name}{rank}") for rank in range(n)))

    def end(name):
        touch(f"end-{name}")
        until(lambda: os.system(f"brood ps -l | grep -q '^[0-9.]* *0 *{open(f'pid-{name}').read()} '"))

    CORES = "CUDA_VISIBLE_DEVICES" not in os.environ
    pmi = connect()
    if CHILD:
        name = sys.argv[1]
        if RANK == 0:
            with open(f"pid-{name}", "w") as file:
                file.write(str(os.getpid()))
        os.symlink(place(), f"{name}{RANK}")
        until(lambda: os.path.exists(f"end-{name}") or os.path.exists("end"))
    elif RANK == 0:
        say("parent", place())
        exec(os.environ["PLAN"])
        touch("end")
    else:
        await_file("end")
    pmi.finalize()
"""


def places(sh, launch, plan):
    sh.client(FAMILY)
    done = sh(f"{launch} ./client", env={"PLAN": plan})
    assert done.err == ""
    return {name: rest for name, *rest in map(str.split, done.lines)}


@bound
@pytest.mark.parametrize("option", ["--cpu-bind=cores", "-c1", "--exact", "--cpu-bind=map_cpu:0"])
@launchers
def test_children_of_separate_spawns_get_free_cores_and_give_them_back(sh, option):
    plan = "start('a', host='n1'); end('a'); start('b', host='n1'); start('c', host='n2'); start('d', host='n2')"
    seen = places(sh, f"salloc -Q -N2 --exclusive srun -N1 -n1 -w n1 {option}", plan)
    assert all("," not in cpus for (cpus,) in seen.values())
    assert seen["a"] == seen["b"] != seen["parent"] and seen["c"] != seen["d"]


@bound
@launchers
def test_cores_are_shared_evenly_once_none_is_free(sh):
    seen = places(sh, "salloc -Q -N1 --exclusive srun -n1 --cpu-bind=cores", f"start('a', {3 * len(CPUS) - 1})")
    assert sorted(map(int, seen["parent"] + seen["a"])) == sorted(CPUS * 3)


@bound
@pytest.mark.parametrize("option", ["", "--cpu-bind=none", f"-c{len(CPUS)}"])
@launchers
def test_an_unbound_parent_has_unbound_children(sh, option):
    seen = places(sh, f"salloc -Q -N1 --exclusive srun -n1 {option}", f"start('a', {len(CPUS)})")
    assert set(seen["parent"] + seen["a"]) == {",".join(map(str, CPUS))}


@bound
@launchers
def test_children_stay_on_the_cpus_of_their_job(sh):
    seen = places(sh, "salloc -Q -w n1 -n1 --no-shell; salloc -Q -w n1 -n1 srun", "start('a', 2)")
    assert seen["a"] == seen["parent"] * 2 != [str(CPUS[0])] * 2


@with_gpus
@pytest.mark.parametrize(
    "launch",
    [
        "salloc -Q -N1 -n4 --gpus-per-task=1 srun -n1",
        "salloc -Q -N1 -n4 --gres=gpu:4 srun -n1 --gres=gpu:1",
        "salloc -Q -N1 -n4 --gpus=4 srun -n1 --gpus=1",
    ],
)
@launchers
def test_children_of_separate_spawns_get_free_gpus_give_them_back_and_then_share(sh, launch):
    seen = places(sh, launch, "start('a'); start('b'); end('a'); [start(name) for name in 'cdef']")
    assert [gpus for (gpus,) in seen.values()] == ["0", "1", "2", "1", "3", "0", "1"]


@with_gpus
@launchers
def test_the_ranks_of_a_child_share_gpus_if_those_of_its_parent_do(sh):
    seen = places(sh, "salloc -Q -N1 -n4 --gres=gpu:4 srun -n2 --gres=gpu:2", "start('a', 2)")
    assert seen == {"parent": ["0,1"], "a": ["2,3", "2,3"]}


@with_gpus
@pytest.mark.parametrize("binding, parent, free", [("map_gpu:2,0", "2", ["1", "3"]), ("per_task:1", "0", ["2", "3"])])
@launchers
def test_children_keep_clear_of_the_gpus_that_their_parent_is_bound_to(sh, binding, parent, free):
    seen = places(sh, f"salloc -Q -N1 -n4 --gres=gpu:4 srun -n2 --gpu-bind={binding}", "start('a', 2)")
    assert seen == {"parent": [parent], "a": free}


@with_gpus
@launchers
def test_one_spawn_gets_the_free_gpus_of_nodes_that_differ(sh):
    other_job = "salloc -Q -w n2 --gres=gpu:2 --no-shell"
    launch = f"{other_job}; salloc -Q -N2 -n6 --gpus-per-task=1 srun -N1 -n1 -w n1"
    seen = places(sh, launch, "start('a', 5, host='n1:3,n2:2')")
    assert seen == {"parent": ["0"], "a": ["1", "2", "3", "2", "3"]}


@pytest.mark.cluster(cpus=len(CPUS), gpus=4, conf=["TaskPlugin=task/affinity"])
@launchers
def test_ps_shows_each_rank_s_pid_node_cores_and_gpus(sh):
    sh.client("""
        pmi = connect()
        gpu = int(os.environ["CUDA_VISIBLE_DEVICES"])
        say(os.getpid(), HOST, *os.sched_getaffinity(0), gpu)
        if CHILD:
            await_file("end")
        else:
            assert pmi.spawn(Command(SELF))
            os.system("brood ps -l >table; brood ps --json >json; touch end")
        pmi.finalize()
    """)
    done = sh("salloc -Q -w n2 -n2 --gpus-per-task=1 srun -n1 --cpu-bind=cores ./client")
    truth = [line.split() for line in done.lines]
    header, *rows = [line.split() for line in sh.read("table").split("\n\n")[1].splitlines()]
    assert header == ["STEP", "RANK", "PID", "NODE", "CORES", "GPUS"]
    assert [row[1:] for row in rows] == [["0", *rank] for rank in truth]
    assert [step["processes"] for step in json.loads(sh.read("json"))["steps"]] == [
        [{"rank": 0, "pid": int(pid), "node": node, "cores": [int(core)], "gpus": [int(gpu)]}]
        for pid, node, core, gpu in truth
    ]
