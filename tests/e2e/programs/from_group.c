/* The even and the odd ranks each make a communicator from a group, in an MPI-4 session. */
#include "check.h"

int main(void)
{
    int rank, sum;
    MPI_Session session;
    MPI_Group world, half;
    MPI_Comm comm;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &world);
    MPI_Group_rank(world, &rank);
    MPI_Group_incl(world, 2, (int[]){rank % 2, rank % 2 + 2}, &half);
    MPI_Comm_create_from_group(half, rank % 2 ? "odd" : "even", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, comm);
    printf("%d %d\n", rank, sum);
    MPI_Comm_free(&comm);
    MPI_Group_free(&half);
    MPI_Group_free(&world);
    MPI_Session_finalize(&session);
    return 0;
}
