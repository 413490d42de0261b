/* Preloaded into root's srun, which then acts as the user OWNER, but calls the MPI plugin as root.
 * That is what Slurm's step manager does under `srun --async`, for releases that lack it. */
#include <dlfcn.h>
#include <pwd.h>
#include <stdlib.h>
#include <unistd.h>

static uid_t owner;

static void become(uid_t uid)
{
    if (setresuid(uid, uid, 0))
        abort();
}

__attribute__((constructor)) static void start(void)
{
    struct passwd *account = getpwnam(getenv("OWNER"));
    if (!account || setgid(account->pw_gid))
        abort();
    owner = account->pw_uid;
    unsetenv("LD_PRELOAD");
    become(owner);
}

void *mpi_g_client_prelaunch(const void *step, char ***env)
{
    void *(*prelaunch)(const void *, char ***) = dlsym(RTLD_NEXT, "mpi_g_client_prelaunch");
    become(0);
    void *state = prelaunch(step, env);
    become(owner);
    return state;
}
