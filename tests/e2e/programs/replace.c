/* replace ROUNDS [wait]: Open MPI 5's fault tolerance. In each round a rank is killed, and the others revoke, shrink,
 * spawn substitutes and merge with them. With "wait", each rank notes its pids in pids-HOST, and is killed by the test. */
#include "check.h"
#include <signal.h>

#if defined(OPEN_MPI) && OMPI_MAJOR_VERSION >= 5
#include <mpi-ext.h>

/* What substitutes must be told. */
static struct { int round, size; } state;

static MPI_Comm merge(MPI_Comm inter, int is_new)
{
    MPI_Comm all;
    CHECK(!MPI_Intercomm_merge(inter, is_new, &all) && !MPI_Comm_free(&inter));
    MPI_Comm_set_errhandler(all, MPI_ERRORS_RETURN);
    CHECK(!MPI_Bcast(&state, sizeof state, MPI_BYTE, 0, all));
    return all;
}

int main(int argc, char **argv)
{
    int rank, size, one = 1, sum;
    MPI_Comm all, inter, rest;
    MPI_Init(&argc, &argv);
    CHECK(argc >= 2);
    MPI_Comm_get_parent(&inter);
    MPI_Comm_size(MPI_COMM_WORLD, &state.size);
    if (inter != MPI_COMM_NULL) all = merge(inter, 1);
    else CHECK(!MPI_Comm_dup(MPI_COMM_WORLD, &all) && !MPI_Comm_set_errhandler(all, MPI_ERRORS_RETURN));

    while (state.round++ < atoi(argv[1])) {
        MPI_Comm_rank(all, &rank);
        MPIX_Comm_agree(all, &one);
        if (argc > 2) CHECK(!system("echo $PPID >>pids-$(hostname)"));
        else if (rank == 0) usleep(100000), raise(SIGKILL);
        while (MPI_Barrier(all) == MPI_SUCCESS) usleep(20000);
        MPIX_Comm_revoke(all);
        /* Ranks that die together may be noticed apart. */
        if (argc > 2) usleep(500000);
        CHECK(!MPIX_Comm_shrink(all, &rest) && !MPI_Comm_free(&all));
        MPI_Comm_size(rest, &size);
        CHECK(!MPI_Comm_spawn(argv[0], argv + 1, state.size - size, MPI_INFO_NULL, 0, rest, &inter, MPI_ERRCODES_IGNORE));
        CHECK(!MPI_Comm_free(&rest));
        all = merge(inter, 0);
    }
    char host[256] = "";
    CHECK(!MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, all) && !gethostname(host, sizeof host - 1));
    printf("%d %s\n", sum, host);
    fflush(stdout);
    MPIX_Comm_agree(all, &one);
    /* MPI_Finalize of Open MPI 5.0 corrupts its heap once communicators of several worlds have been revoked. */
    _exit(0);
}
#else
int main(void) { return 1; }
#endif
