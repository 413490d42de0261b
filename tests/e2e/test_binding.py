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
def test_ranks_that_see_all_gpus_are_shown_with_them(sh):
    sh.client('pmi = connect(); os.system("brood ps --json"); pmi.finalize()')
    (step,) = json.loads(sh("salloc -Q -w n1 -n1 --gpus=3 srun ./client").out)["steps"]
    assert step["processes"][0]["gpus"] == [0, 1, 2]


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


def gres(*lines, attributes, types="gpu"):
    text = "".join(line.replace("File=", "File=/run/brood-cluster/gpu") + "\n" for line in lines)
    return pytest.mark.cluster(gpus=8, conf=[f"GresTypes={types}"], node_conf=attributes, files={"gres.conf": text})


two_types = gres("Name=gpu Type=a File=[0-3]", "Name=gpu Type=v File=[4-7]", attributes=["Gres=gpu:a:4,gpu:v:4"])
only_on_n2 = gres("NodeName=n2 Name=gpu File=[0-3]", attributes=["Gres=gpu:4", "n1:Gres=gpu:0"])
with_shards = gres("Name=gpu File=[0-1]", "Name=shard Count=8", attributes=["Gres=gpu:2,shard:8"], types="gpu,shard")

# Spawns as many children as its first word says, with the info keys that follow. Each says what it has.
CHILDREN = """
    pmi = connect()
    if CHILD:
        say(HOST, *(os.environ.get(name, "none") for name in ("CUDA_VISIBLE_DEVICES", "SLURM_SHARDS_ON_NODE")))
    elif RANK == 0 and not pmi.spawn(Command(SELF, n=int(sys.argv[1]), **dict(w.split("=") for w in sys.argv[2:]))):
        say("refused")
    pmi.fence()
    pmi.finalize()
"""


def gives_each_task_both_types(sh):
    """Slurm 24.11 drops all but the first type of --gpus-per-task."""
    return "," in sh("srun -Q -w n1 -n1 --gpus-per-task=a:1,v:1 printenv CUDA_VISIBLE_DEVICES").out


@two_types
@launchers
def test_children_get_free_gpus_of_each_type_that_their_parent_has_asked_for(sh):
    sh.client(CHILDREN)
    for option, gpus in {
        "--gpus-per-task=a:1,v:1": ["1,5", "2,6"] if gives_each_task_both_types(sh) else ["1,4", "2,5"],
        "--gpus-per-task=v:1": ["5", "6"],
        "--gres=gpu:a:1,gpu:v:2": ["1,6,7", "1,6,7"],
        "--gpus=a:2,v:1": ["2,3,5", "2,3,5"],
        "--gres=none": ["none", "none"],
    }.items():
        done = sh(f"salloc -Q -w n1 -n4 --gres=gpu:a:4,gpu:v:4 srun -n1 {option} ./client 2")
        assert sorted(done.lines) == [f"n1 {own} none" for own in gpus], option


@two_types
def test_the_ranks_of_brood_run_get_the_types_that_the_job_has_asked_for(sh):
    for request, gpus in {
        "--gpus-per-task=a:1,v:2": ["0,4,5", "1,6,7"] if gives_each_task_both_types(sh) else ["0", "1"],
        "--exclusive --gpus-per-task=v:1": ["4", "5"],
    }.items():
        assert sorted(sh(f"salloc -Q -N1 -w n1 -n2 {request} brood run printenv CUDA_VISIBLE_DEVICES").lines) == gpus


@only_on_n2
def test_ranks_that_are_to_have_gpus_are_refused_on_a_node_without_any(sh):
    run = "brood run -n 1 --gpus-per-task 1"
    sh(f"salloc -Q -N2 --exclusive {run} true", status=1).complained("needs a job that has GPUs on all its nodes")
    job = "salloc -Q -w n1 -n1 : -w n2 -n1 --gres=gpu:2"
    assert sh(f"{job} {run} printenv SLURMD_NODENAME CUDA_VISIBLE_DEVICES").lines == ["n2", "0"]
    sh(f"{job} {run} -H n1 true", status=1).complained("the job has no GPUs on host n1")


@only_on_n2
@launchers
def test_children_that_are_to_have_gpus_are_refused_in_a_component_without_any(sh):
    sh.client(CHILDREN)
    parent = "salloc -Q -w n2 -n3 --gpus-per-task=1 : -w n1 -n1 srun -n1 ./client"
    assert sorted(sh(f"{parent} 2").lines) == ["n2 1 none", "n2 2 none"]
    done = sh(f"{parent} 1 host=n1")
    assert done.lines == ["refused"]
    done.complained("the job has no GPUs on host n1")
    # A component of the step that has asked for none has a rule of its own.
    assert [line.split()[0] for line in sh(f"{parent} 1 host=n1 : -n1 ./client").lines] == ["n1"]


@with_shards
@launchers
def test_children_get_as_many_shards_as_their_parent_of_the_jobs_gpu(sh):
    sh.client(CHILDREN)
    other_job = "salloc -Q -w n1 --gres=gpu:1 --no-shell"
    assert sh(f"{other_job}; salloc -Q -w n1 -n2 --gres=shard:4 srun -n1 --gres=shard:1 ./client 1").lines == ["n1 1 1"]


@with_gpus
def test_a_child_whose_step_lacks_its_gpu_does_not_start(sh):
    """A step has the options of its first node's component, which here has asked for no GPUs."""
    sh.client(CHILDREN)
    client = "./client 2 hosts=n1:1,n2:1"
    done = sh(f"job --gres=gpu:4 srun -N1 -n1 --gres=none {client} : -N1 -n1 --gres=gpu:1 {client}")
    assert "refused" in done.lines and "n2 none none" not in done.lines
    done.complained("is to have GPU 1, which Slurm has not given its step")


@with_gpus
def test_a_step_whose_ranks_see_all_gpus_holds_none(sh):
    """So a run that may not oversubscribe finds them all free."""
    sh.client('pmi = connect(); touch("running"); await_file("end"); pmi.finalize()')
    run = "BROOD_OVERSUBSCRIBE=0 brood run -n 2 --gpus-per-task 1 printenv CUDA_VISIBLE_DEVICES"
    script = f"srun -n1 ./client & soon test -e running; {run}; touch end; wait $!"
    assert sorted(sh(f"salloc -Q -w n1 -n4 --gpus=2 bash -ec '{script}'").lines) == ["0", "1"]
