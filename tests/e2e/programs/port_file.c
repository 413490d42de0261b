/* port_file server|client FILE NAME: two programs meet at a port that is written in a file, and each prints ok.
 * Before they meet the server publishes NAME, which a client of another job must not find even afterwards. */
#include "check.h"

int main(int argc, char **argv)
{
    int rank, remote, sum;
    char port[MPI_MAX_PORT_NAME] = "", found[MPI_MAX_PORT_NAME];
    MPI_Comm inter;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    CHECK(argc == 4);
    int server = !strcmp(argv[1], "server");
    if (rank == 0) {
        if (server) {
            CHECK(MPI_Open_port(MPI_INFO_NULL, port) == MPI_SUCCESS);
            CHECK(MPI_Publish_name(argv[3], MPI_INFO_NULL, port) == MPI_SUCCESS);
        }
        FILE *file = fopen(argv[2], server ? "w" : "r");
        CHECK(file && (server ? fputs(port, file) >= 0 : !!fgets(port, sizeof port, file)) && !fclose(file));
    }
    if ((server ? MPI_Comm_accept : MPI_Comm_connect)(port, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &inter) != MPI_SUCCESS) {
        puts("refused");
        return MPI_Finalize();
    }
    if (!server) CHECK(MPI_Lookup_name(argv[3], MPI_INFO_NULL, found) != MPI_SUCCESS);
    int mine = server ? 100 : 7;
    MPI_Comm_remote_size(inter, &remote);
    CHECK(MPI_Allreduce(&mine, &sum, 1, MPI_INT, MPI_SUM, inter) == MPI_SUCCESS);
    CHECK(sum == remote * (server ? 7 : 100));
    CHECK(MPI_Comm_disconnect(&inter) == MPI_SUCCESS);
    MPI_Finalize();
    if (rank == 0) puts("ok");
    return 0;
}
