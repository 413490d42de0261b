"""Tools that call mpiexec or tell launchers apart, and MVAPICH. `make test-tools` installs them, and runs this."""

import pytest

from harness import CACHE, mpis

pytestmark = pytest.mark.cluster(plugin=False)

CALLERS = CACHE / "callers/bin"
# Only a rank of brood has this.
WHOSE = "${PMIX_NAMESPACE%%[-.]*}"


@pytest.fixture(autouse=True)
def on_path(sh):
    """brood, and behind it the launcher of the test's MPI."""
    hidden = "/usr" if sh.mpi == "ompi4" else CACHE / sh.mpi
    sh.env["PATH"] = f"{sh.cluster.prefix}/libexec/brood:{CALLERS}:{hidden}/bin:{sh.env['PATH']}"


@mpis("mpich5", "intel", "ompi4", "ompi5")
def test_psij_gets_each_ranks_output_without_tags(sh):
    sh.write("rank", f'#!/bin/sh\n$BIN/hello 3; echo "{WHOSE} $PMIX_RANK"; echo "error $PMIX_RANK" >&2')
    sh.program("hello")
    sh.write(
        "submit.py",
        """
        from pathlib import Path
        from psij import Job, JobExecutor, JobSpec, ResourceSpecV1

        files = {"stdout_path": Path("out").absolute(), "stderr_path": Path("err").absolute()}
        job = Job(JobSpec("./rank", launcher="mpirun", resources=ResourceSpecV1(process_count=3), **files))
        JobExecutor.get_instance("local").submit(job)
        print(job.wait().state)
        """,
    )
    # PSI/J does not wait for its filters.
    sh("job python submit.py; soon grep -q 'error 2' err; soon grep -q 'brood 2' out").printed("COMPLETED")
    assert sorted(sh.read("out").splitlines()) == ["brood 0", "brood 1", "brood 2", "ok"]
    assert sorted(sh.read("err").splitlines()) == ["error 0", "error 1", "error 2"]


@mpis("mpich5", "intel", "ompi4", "ompi5")
def test_mdb_runs_each_rank_under_gdb(sh):
    commands = ["break MPI_Finalize", "run 2", "show environment PMIX_NAMESPACE", "continue"]
    sh.write("script", "command set breakpoint pending on\n" + "".join(f"command {it}\n" for it in commands))
    done = sh("""
        mdb launch -n 2 -h localhost -t $BIN/hello >log 2>&1 &
        soon test -s .mdb.appfile
        mdb attach -h localhost --connection-attempts 60 <script
        wait $!
    """)
    for words in ("in PMPI_Finalize", "PMIX_NAMESPACE = brood", "exited normally"):
        assert done.out.count(words) == 2, words


@pytest.mark.parametrize(
    "mpi, start", [("ompi4", "mpirun"), ("ompi4", "job mpirun -N 1"), ("mpich5", "job mpiexec -ppn 1")]
)
def test_jax_finds_its_processes_by_itself(sh, start):
    sh.write(
        "gather.py",
        """
        import jax
        from jax.experimental.multihost_utils import process_allgather

        jax.distributed.initialize()
        print(process_allgather(jax.process_index() + 1).tolist())
        """,
    )
    done = sh(f"JAX_PLATFORMS=cpu {start} -n 2 python gather.py", timeout=300)
    assert done.lines.count("[1, 2]") == 2


@mpis("mpich5")
@pytest.mark.parametrize(
    "start, nodes",
    [("mpiexec -n 2", 1), ("salloc -Q -N2 --ntasks-per-node=1 mpiexec", 2)],
    ids=["outside", "in_a_job"],
)
def test_lightning_trains_one_model_on_all_ranks(sh, start, nodes):
    sh.write(
        "train.py",
        f"""
        import lightning, torch
        from lightning.pytorch.demos.boring_classes import BoringModel

        options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        options |= dict(accelerator="cpu", strategy="ddp", devices={2 // nodes}, num_nodes={nodes})
        trainer = lightning.Trainer(max_steps=2, **options)
        trainer.fit(model := BoringModel())
        weights = trainer.strategy.all_gather(model.layer.weight)
        print(f"rank {{trainer.global_rank}} of {{len(weights)}}:", torch.equal(*weights))
        """,
    )
    done = sh(f"TORCHINDUCTOR_CACHE_DIR=$PWD {start} {CACHE}/lightning/bin/python train.py", timeout=300)
    assert sorted(line for line in done.lines if "rank" in line) == ["rank 0 of 2: True", "rank 1 of 2: True"]


@mpis("mpich5")
def test_petscs_configure_takes_it_for_mpichs(sh):
    configure = "/usr/bin/python3 configure --with-cc=mpicc.mpich --with-cxx=0 --with-fc=0 --with-x=0 PETSC_ARCH=here"
    sh(f"cp -r {CACHE}/petsc-source petsc; cd petsc; {configure}", timeout=1200)
    assert f"MPIEXEC = {sh.cluster.prefix}/libexec/brood/mpiexec" in sh.read("petsc/here/lib/petsc/conf/petscvariables")
    assert "Unable to run" not in sh.read("petsc/here/lib/petsc/conf/configure.log")


@mpis("mvapich")
@pytest.mark.cluster(plugin=True)
@pytest.mark.parametrize("start", ["srun", "mpiexec"])
def test_mvapich_starts_and_spawns(sh, start):
    assert "HYDRA" in sh("mpiexec --version").out
    assert sh(f"job {start} -n 10 $BIN/hello 10; job {start} -n 2 $BIN/spawn 2 2").lines == ["ok", "ok"]
