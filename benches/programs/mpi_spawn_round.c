/* The median time to spawn one child, meet it in a barrier, and disconnect. */
#include "bench.h"
#include <mpi.h>

enum { ROUNDS = 5 };

int main(int argc, char **argv)
{
	double times[ROUNDS];
	MPI_Comm other;
	MPI_Init(&argc, &argv);
	MPI_Comm_get_parent(&other);
	if (other != MPI_COMM_NULL) return MPI_Barrier(other) || MPI_Comm_disconnect(&other) || MPI_Finalize();
	for (int i = 0; i < ROUNDS; i++) {
		long long t = now_us();
		MPI_Comm_spawn(argv[0], MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other, MPI_ERRCODES_IGNORE);
		MPI_Barrier(other);
		MPI_Comm_disconnect(&other);
		times[i] = now_us() - t;
	}
	report("round", median(times, ROUNDS));
	return MPI_Finalize();
}
