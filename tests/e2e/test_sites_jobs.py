"""The kinds of job and the options of srun that a site's users really give."""

import os
import re

import pytest

from harness import mpis
from release import RELEASE

# Each rank tells who it is. The last one spawns a child on each node.
FAMILY = """
    pmi = connect()
    pmi.put(f"from-{RANK}", HOST)
    pmi.fence()
    assert all(pmi.get(f"from-{rank}") for rank in range(SIZE))
    say("child" if CHILD else "parent", RANK, SIZE, pmi.appnum, HOST)
    assert CHILD or RANK < SIZE - 1 or pmi.spawn(Command(SELF, n=2, hosts="n1:1,n2:1"))
    pmi.fence()
    pmi.finalize()
"""
CHILDREN = ["child 0 2 0 n1", "child 1 2 0 n2"]


def quiet_lines(sh, script, **options):
    done = sh(script, **options)
    assert done.err == ""
    return sorted(done.lines)


@pytest.mark.parametrize(
    "launch",
    [
        "srun -Q -n2 -w n1 ./client : -n1 -w n2 ./client",
        "salloc -Q -n2 -w n1 : -n1 -w n2 srun ./client : ./client",
        "job srun -N1 -n2 -w n1 ./client : -N1 -n1 -w n2 ./client",
    ],
    ids=["bare", "heterogeneous job", "plain job"],
)
def test_a_heterogeneous_step_is_one_world_that_can_spawn(sh, launch):
    # One spawn lies within one component of a heterogeneous job.
    sh.client(FAMILY.replace('hosts="n1:1,n2:1"', 'host="n2"'))
    parents = ["parent 0 3 0 n1", "parent 1 3 0 n1", "parent 2 3 1 n2"]
    assert quiet_lines(sh, launch) == ["child 0 2 0 n2", "child 1 2 0 n2", *parents]


@mpis("mpich5", "ompi5")
def test_mpi_spawns_from_a_heterogeneous_step(sh):
    sh("salloc -Q -n3 -w n1 : -n1 -w n2 srun -n1 $BIN/spawn 2 2 : $BIN/spawn 2 2").printed("ok")


def test_multi_prog_is_one_world_that_can_spawn(sh):
    sh.client(FAMILY)
    sh.write("programs", "# ranks program\n0,2 ./client a\n* ./client b %t\n")
    parents = ["parent 0 4 0 n1", "parent 1 4 1 n1", "parent 2 4 0 n2", "parent 3 4 1 n2"]
    assert quiet_lines(sh, "salloc -Q -N2 --ntasks-per-node=2 srun -n4 --multi-prog programs") == CHILDREN + parents


@mpis("mpich5", "ompi5")
def test_mpi_appnum_numbers_the_programs(sh):
    script = """
        printf '0 %s\\n1-2 %s\\n' $BIN/appnum $BIN/appnum >programs
        job bash -c 'srun -n3 --multi-prog programs && srun -N1 -n1 $BIN/appnum : -N1 -n2 $BIN/appnum'
    """
    assert sh(script).lines == ["0 1 1"] * 2


def test_each_task_of_a_job_array_has_its_own_family_and_output(sh):
    sh.client("""
        pmi = connect()
        say("child" if CHILD else "parent", os.environ["SLURM_ARRAY_TASK_ID"])
        assert CHILD or pmi.spawn(Command(SELF))
        pmi.finalize()
    """)
    job = sh("""
        sbatch --parsable -a 4,7 -o log --wrap 'srun -o %A_%a ./client && touch ended$SLURM_ARRAY_TASK_ID'
        soon test -e ended4 -a -e ended7
    """).out.strip()
    for task in (4, 7):
        assert sorted(sh.read(f"{job}_{task}").splitlines()) == [f"child {task}", f"parent {task}"]


@mpis("intel", "mpich5", "ompi5")
@pytest.mark.parametrize("layout", ["-N2 -n3 -m cyclic", "-n3 -m arbitrary -w n2,n1,n1"], ids=["cyclic", "arbitrary"])
def test_an_uneven_world_spawns_an_uneven_one(sh, layout):
    sh(f"salloc -Q -N2 --ntasks-per-node=3 srun {layout} $BIN/spawn 3 3").printed("ok")


@pytest.mark.parametrize("options", ["--export=NONE", "--exact -c2", "--exclusive"])
def test_an_option_of_the_parent_does_not_hinder_its_children(sh, options):
    sh.client(FAMILY)
    assert quiet_lines(sh, f"job srun -N1 -n1 -w n1 {options} ./client") == [*CHILDREN, "parent 0 1 0 n1"]


@pytest.mark.cluster(cpus=os.cpu_count(), conf=["TaskPlugin=task/affinity"])
def test_a_parent_that_is_bound_by_a_mask_spawns_more_ranks_than_the_mask_names(sh):
    sh.client(FAMILY)
    launch = "salloc -Q -N2 --exclusive srun -N1 -n1 -w n1 --cpu-bind=mask_cpu:1 ./client"
    assert quiet_lines(sh, launch) == [*CHILDREN, "parent 0 1 0 n1"]


@mpis("ompi4")
def test_mpi_spawns_under_export_none(sh):
    sh("job srun -n1 -N1 --export=$(compgen -e OMPI_ | paste -sd,) $BIN/spawn 1 1").printed("ok")


def test_what_export_none_keeps_from_the_parent_is_kept_from_its_children(sh):
    sh.client("pmi = connect(); assert pmi.spawn(shell('echo ${PRIVATE-unset}')); pmi.finalize()")
    assert quiet_lines(sh, "PRIVATE=1 srun --export=NONE ./client") == ["unset"]


@pytest.mark.cluster(conf=["SelectTypeParameters=CR_CPU_Memory"])
@pytest.mark.parametrize(
    "launch",
    [
        "salloc -Q -N2 --mem=100 srun --mem=100",
        "salloc -Q -N2 -n4 --mem-per-cpu=50 srun --exact",
    ],
)
def test_children_start_though_the_parent_holds_the_job_s_memory(sh, launch):
    sh.client(FAMILY)
    assert quiet_lines(sh, f"{launch} -N1 -n1 -w n1 ./client") == [*CHILDREN, "parent 0 1 0 n1"]


def test_a_step_without_an_allocation_starts_and_its_spawn_is_refused(sh):
    sh.client("""
        pmi = connect()
        pmi.fence()
        assert RANK or not pmi.spawn(shell("true"))
        pmi.fence()
        say("ok")
        pmi.finalize()
    """)
    done = sh("srun --no-alloc -w n1,n2 -n2 ./client", user="root")
    assert done.lines == ["ok", "ok"]
    done.complained("spawn")


if RELEASE >= (24, 5):

    @pytest.mark.cluster(conf=["SlurmctldParameters=enable_stepmgr", "PrologFlags=Contain"])
    def test_a_job_that_manages_its_own_steps_can_spawn(sh):
        sh.client(FAMILY)
        done = sh("job bash -c 'echo $SLURM_STEPMGR >manager; srun -N1 -n1 -w n1 ./client'")
        assert (sh.read("manager"), sorted(done.lines)) == ("n1\n", [*CHILDREN, "parent 0 1 0 n1"])


if RELEASE >= (25, 5):

    def test_a_wait_for_the_tasks_children_is_refused_as_it_would_never_end(sh):
        # srun takes the option only where it believes in cgroups.
        sh("sed s,proctrack/linuxproc,proctrack/cgroup, $CONF/slurm.conf >slurm.conf")
        done = sh("exits failure job env SLURM_CONF=$PWD/slurm.conf srun -n1 --wait-for-children true")
        done.complained("--wait-for-children", "--mpi=none")
        # The node knows better, and its slurmstepd may hang as it refuses the step.
        sh("kill -KILL $(pgrep -x slurmstepd) 2>/dev/null || true", user="root")


def test_children_have_the_limits_that_their_parent_was_given(sh):
    sh.client("""
        pmi = connect()
        os.system("echo $(ulimit -n) $(ulimit -s) $(umask)")
        assert CHILD or pmi.spawn(Command(SELF))
        pmi.finalize()
    """)
    limits = "ulimit -Sn 1500 -s 4000; umask 027"
    assert quiet_lines(sh, f"{limits}; srun ./client") == ["1500 4000 0027"] * 2
    parent, child = quiet_lines(sh, f"{limits}; srun --propagate=STACK ./client")
    assert parent == child and parent.endswith(" 4000 0027") and not parent.startswith("1500 ")


def test_all_steps_of_a_job_have_one_omni_path_key_and_other_jobs_another(sh):
    sh.client("""
        pmi = connect()
        say(os.environ["OMPI_MCA_orte_precondition_transports"])
        assert CHILD or pmi.spawn(Command(SELF))
        pmi.finalize()
    """)
    keys = quiet_lines(sh, "job sh -c 'srun -N1 -n1 ./client; srun -N1 -n1 ./client'")
    assert keys == keys[:1] * 4 and re.fullmatch("[0-9a-f]{16}-[0-9a-f]{16}", keys[0])
    assert keys[0] not in quiet_lines(sh, "srun ./client")
    assert quiet_lines(sh, "OMPI_MCA_orte_precondition_transports=own srun ./client") == ["own"] * 2


def test_ranks_take_slingshot_s_job_vni_and_children_ask_for_the_same_network(sh):
    """No switch plugin runs here, so srun's environment stands in for what that sets."""
    sh.client("""
        pmi = connect()
        say(os.environ.get("SLINGSHOT_VNIS"), os.environ.get("SLINGSHOT_SVC_IDS"))
        assert CHILD or pmi.spawn(Command(SELF))
        pmi.finalize()
    """)
    done = sh("SLINGSHOT_VNIS=2001,1030 SLINGSHOT_SVC_IDS=5 BROOD_TRACE=1 srun --network=job_vni ./client")
    assert sorted(done.lines) == ["1030,2001 5", "None None"]
    assert re.search("runs .* --network=job_vni ", done.err)


@pytest.mark.cluster(separate_hosts=True, fresh=True)
def test_nodes_reach_each_other_at_their_node_addr_and_not_where_srun_sees_them(sh):
    script = """
        address() { getent hosts $1 | cut -d' ' -f1; }
        device() { on $1 ip route get $(address $2) | cut -d' ' -f3 | head -n1; }
        on head ip route add 192.0.2.0/24 dev $(device head n1)
        for n in 1 2; do
            on n$n ip address add 192.0.2.$n/32 dev $(device n$n head)
            on n$n ip route add $(address head) dev $(device n$n head) src 192.0.2.$n
        done
    """
    sh(script, user="root")
    sh("srun -N2 -n2 $PLAIN/pmix_hello 2").printed("ok")


class TestOutput:
    @pytest.fixture(autouse=True)
    def talker(self, sh):
        sh.client("""
            pmi = connect()
            who = "child" if CHILD else "parent"
            for turn in ("before", "after")[: 2 - CHILD]:
                say(who, "out")
                os.write(2, f"{who} err\\n".encode())
                if turn == "before" and not CHILD:
                    assert pmi.spawn(Command(SELF))
                    await_file("spoken")
            touch("spoken")
            pmi.finalize()
        """)

    def test_children_write_to_the_parent_s_files_and_overwrite_nothing(self, sh):
        assert quiet_lines(sh, "echo old >out; srun -o out -e err ./client") == []
        for name in ("out", "err"):
            assert sorted(sh.read(name).splitlines()) == [f"child {name}", f"parent {name}", f"parent {name}"]

    def test_a_child_of_a_heterogeneous_step_writes_to_its_component_s_files(self, sh):
        sh.client("pmi = connect(); await_file('spoken'); pmi.finalize()", "silent")
        assert quiet_lines(sh, "srun -Q -n1 -o out -e err ./client : -n1 -o other ./silent") == []
        assert sorted(sh.read("out").splitlines()) == ["child out", "parent out", "parent out"]
        assert sh.read("other") == ""

    def test_one_file_takes_both_streams(self, sh):
        assert quiet_lines(sh, "srun -o out ./client") == []
        assert sorted(sh.read("out").splitlines()) == [
            "child err",
            "child out",
            *["parent err"] * 2,
            *["parent out"] * 2,
        ]

    def test_a_file_for_each_task_loses_no_line(self, sh):
        assert quiet_lines(sh, "srun -o out%t -e err%t ./client") == []
        for name in ("out", "err"):
            assert sorted(sh.read(f"{name}0").splitlines()) == [f"child {name}", f"parent {name}", f"parent {name}"]

    def test_a_pattern_with_the_job_s_name_gives_one_file(self, sh):
        assert quiet_lines(sh, "srun -J solver -o %x.out -e none ./client") == []
        assert sorted(sh.read("solver.out").splitlines()) == ["child out", "parent out", "parent out"]

    @pytest.mark.parametrize("files", [">out 2>err", "-o out -e err"])
    def test_labels_tell_a_child_s_lines_apart(self, sh, files):
        sh(f"srun -l {files} ./client")
        for name in ("out", "err"):
            *parent, child = sorted(sh.read(name).splitlines())
            assert parent == [f"0: parent {name}"] * 2
            assert re.fullmatch(rf"\[\d+\.1\] 0: child {name}", child)


def test_children_leave_standard_input_to_the_parent(sh):
    sh.client("""
        pmi = connect()
        assert pmi.spawn(shell("echo child $(wc -c); touch read"))
        say("parent", sys.stdin.read())
        pmi.finalize()
    """)
    assert quiet_lines(sh, "{ soon test -e read; printf text; } | srun ./client") == ["child 0", "parent text"]


GPU_REQUESTS = [
    ("--gres=gpu:4", "--gres=gpu:2", 2),
    ("--gres=gpu:3", "", 3),
    ("--gres=gpu:4", "--gres=none", 0),
    ("--gpus-per-task=3", "", 3),
    ("--gres=gpu:4", "--gpus-per-task=1", 1),
    ("--gpus-per-node=4", "--gpus-per-node=2", 2),
    ("--gpus=8", "--gpus=2", 2),
]
GPU_BINDINGS = [("--gres=gpu:4", "--gpu-bind=per_task:1"), ("--gres=gpu:2", "--ntasks-per-gpu=2")]
if RELEASE >= (23, 11):
    GPU_REQUESTS += [
        ("--gres=gpu:4", "--tres-per-task=gres/gpu:1", 1),
        ("--gpus-per-task=3", "--tres-per-task=gres/gpu:3", 3),
        ("--tres-per-task=gres/gpu:2", "", 2),
    ]
    GPU_BINDINGS += [("--gres=gpu:4", "--tres-bind=gres/gpu:per_task:1"), ("--gpus-per-task=1", "--gpu-bind=single:1")]


@pytest.mark.cluster(gpus=4)
@pytest.mark.parametrize("job, step, count", GPU_REQUESTS)
def test_children_get_as_many_gpus_as_their_parent(sh, job, step, count):
    sh.client("""
        pmi = connect()
        say(len(os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()))
        assert CHILD or pmi.spawn(Command(SELF, host="n1"), Command(SELF, host="n2"))
        pmi.finalize()
    """)
    assert quiet_lines(sh, f"salloc -Q -N2 -n2 {job} srun -N1 -n1 {step} ./client") == [str(count)] * 3


@pytest.mark.cluster(gpus=4)
@pytest.mark.parametrize(
    "launch",
    [
        "salloc -Q -N2 -n2 --gpus=8 srun",
        "salloc -Q -N2 -n4 --gpus=5 srun -n2",
        "srun -Q -N2 -n2 --gpus=5",
        "salloc -Q -N2 -n2 --gpus=6 --no-shell; srun --jobid=$(squeue -h -o %i)",
    ],
    ids=["even", "uneven", "bare", "from outside"],
)
def test_children_of_a_job_with_a_total_of_gpus_get_what_it_has_on_their_nodes(sh, launch):
    sh.client("""
        pmi = connect()
        count = len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
        say(sys.argv[1], HOST, count)
        assert CHILD or pmi.spawn(Command(SELF, "alone", host=HOST))
        assert CHILD or RANK or pmi.spawn(Command(SELF, "both", n=2, hosts="n1:1,n2:1"))
        pmi.fence()
        pmi.finalize()
    """)
    seen = {
        (who, host): int(count) for who, host, count in map(str.split, quiet_lines(sh, f"{launch} ./client parent"))
    }
    of_job = [seen["parent", host] for host in ("n1", "n2")]
    assert [seen["alone", host] for host in ("n1", "n2")] == of_job
    assert [seen["both", host] for host in ("n1", "n2")] == of_job


@pytest.mark.cluster(gpus=4)
@pytest.mark.parametrize(
    "launch",
    [
        "srun -Q -n1 -w n1 -c2 --gres=gpu:1 ./client : -n1 -w n2 -c4 --gres=gpu:3 ./client",
        "salloc -Q -w n1 -n4 --gpus=4 : -w n2 -n4 --gres=gpu:4"
        " srun -n1 -c2 --gpus=1 ./client : -n1 -c4 --gres=gpu:3 ./client",
        "job --gres=gpu:4 srun -N1 -n1 -c2 --gres=gpu:1 ./client : -N1 -n1 -c4 --gres=gpu:3 ./client",
    ],
    ids=["bare", "heterogeneous job", "plain job"],
)
def test_children_of_a_heterogeneous_step_get_the_resources_of_their_component(sh, launch):
    sh.client("""
        pmi = connect()
        show = "echo $(hostname) $SLURM_CPUS_PER_TASK $(echo $CUDA_VISIBLE_DEVICES | tr , ' ' | wc -w)"
        assert pmi.spawn(shell(show, host=HOST))
        pmi.fence()
        pmi.finalize()
    """)
    assert quiet_lines(sh, launch) == ["n1 2 1", "n2 4 3"]


@pytest.mark.cluster(gpus=4)
@pytest.mark.parametrize("job, step", GPU_BINDINGS)
def test_children_of_tasks_that_are_bound_to_one_gpu_get_one_each(sh, job, step):
    sh.client("""
        pmi = connect()
        assert RANK or pmi.spawn(shell("echo $CUDA_VISIBLE_DEVICES", n=3, host="n1"))
        pmi.fence()
        pmi.finalize()
    """)
    lines = quiet_lines(sh, f"salloc -Q -N1 -w n1 -n4 {job} srun {step} ./client")
    assert lines == (["0", "0", "1"] if "per-gpu" in step else ["0", "1", "2"])


@pytest.mark.parametrize(
    "mpi, mpiexec",
    [
        ("mpich5", "$(dirname $PY)/mpiexec -launcher fork"),
        ("ompi4", "mpiexec.openmpi"),
        ("ompi5", "$(dirname $PY)/mpiexec"),
    ],
)
def test_mpiexec_within_a_step_starts_a_world_of_its_own(sh, mpiexec):
    slots = "--oversubscribe" if sh.mpi.startswith("ompi") else ""
    sh(f"srun -N1 -n1 -c2 {mpiexec} {slots} -n 2 $BIN/hello 2").printed("ok")


@pytest.mark.parametrize(
    "mpi, plugin", [("mpich5", "brood"), ("ompi5", "brood"), ("mpich5", "pmi2"), ("ompi5", "none")]
)
def test_srun_within_a_step_starts_a_world_of_its_own(sh, plugin):
    size = 1 if plugin == "none" else 2
    inner = f"srun --overlap --mpi={plugin} -N{size} -n{size} $BIN/hello {size}"
    sh(f"job srun -N2 -n2 sh -c '[ $PMI_RANK = 0 ] || {inner}'").printed("ok")
    sh("job srun -N2 -n2 sh -c 'rm -rf /tmp/ompi.*'")  # Open MPI leaves this when it runs alone.
