# make test-stock        the fence and abort tests on Slurm's own plugins, which so judge what the tests expect
# make test-old-kernel   the failure tests without the system calls that came after Linux 4.18
# make test-slurm        what depends on Slurm's release, for a second one; the failure tests as above
# make test-mpi4py       mpi4py's own tests of spawn, connect and futures. Not part of `make test`, for its length.
# make test-launchers    every command line of the table, under the real launchers and brood. `make test` has a part.
# make test-tools        PSI/J, mdb, JAX, PyTorch Lightning and PETSc's configure under brood's mpiexec, and MVAPICH.
# make test-pythons      `brood stacks` on every version of Python that it reads. Like the last, not part of `make test`.

FAILURE_TESTS = $(addprefix tests/e2e/test_,failures.py family_endings.py cleanup.py programs.py)

.PHONY: test-stock test-old-kernel test-slurm test-mpi4py test-launchers test-tools test-pythons

test:: test-stock test-old-kernel

test-stock: setup-test test-install
	$(PYTEST) --stock -m stock $(ARGS)

test-old-kernel: setup-test test-install
	$(CC) -Wall -Werror -o '$(CACHE)/old_kernel' tests/e2e/programs/old_kernel.c
	'$(CACHE)/old_kernel' env $(PYTEST) $(FAILURE_TESTS) $(ARGS)

test-slurm: test-old-kernel
	$(PYTEST) --slurm-dependent $(FAILURE_TESTS:%=--ignore=%) $(ARGS)

test-mpi4py: setup-mpi4py test-install
	$(PYTEST) tests/e2e/test_mpi4py.py $(ARGS)

test-launchers: setup-test test-install
	$(PYTEST) tests/e2e/test_launchers.py --all-lines $(ARGS)

test-tools: setup-tools test-install
	$(PYTEST) tests/e2e/test_tools.py $(ARGS)

test-pythons: setup-pythons test-install
	$(PYTEST) tests/e2e/test_stacks.py -k thread_of_python $(ARGS)
