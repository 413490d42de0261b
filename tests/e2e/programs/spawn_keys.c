/* spawn_keys COUNT [KEY=VALUE...]: spawns COUNT copies of itself with these info keys. Each child
 * prints its rank, host, directory and $GREETING. If the spawn fails, the parent prints "refused"
 * and spawns one child without keys. */
#include "check.h"

int main(int argc, char **argv)
{
    int rank;
    MPI_Comm inter;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_get_parent(&inter);
    CHECK((argc == 1) == (inter != MPI_COMM_NULL));
    if (argc == 1) {
        char host[256] = "", *greeting = getenv("GREETING");
        CHECK(!gethostname(host, sizeof host - 1));
        printf("%d %s %s %s\n", rank, host, getcwd(NULL, 0), greeting ? greeting : "-");
    } else {
        char *self = realpath("/proc/self/exe", NULL);
        MPI_Info info;
        MPI_Info_create(&info);
        for (int i = 2; i < argc; i++) {
            char *value = strdup(argv[i]), *key = strsep(&value, "=");
            MPI_Info_set(info, key, value);
        }
        MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
        MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
        if (MPI_Comm_spawn(self, MPI_ARGV_NULL, atoi(argv[1]), info, 0, MPI_COMM_SELF, &inter, MPI_ERRCODES_IGNORE)) {
            puts("refused");
            CHECK(!MPI_Comm_spawn(self, MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, &inter, MPI_ERRCODES_IGNORE));
        }
        MPI_Info_free(&info);
    }
    CHECK(!MPI_Barrier(inter) && !MPI_Comm_disconnect(&inter));
    MPI_Finalize();
    return 0;
}
