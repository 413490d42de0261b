/* A SPANK plugin that treats `srun --box=IMAGE` as pyxis treats --container-image: just before its exec, each
 * task enters a user namespace as root, and takes the directory IMAGE as its root. IMAGE/mounts prepares that. */
#include <limits.h>
#include <sched.h>
#include <slurm/spank.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

SPANK_PLUGIN(box, 1)

static char *image;

static int take_image(int value, const char *argument, int remote)
{
    image = strdup(argument);
    return 0;
}

struct spank_option spank_options[] = {
    {"box", "IMAGE", "Run the tasks in this directory tree", 1, 0, take_image},
    SPANK_OPTIONS_TABLE_END,
};

static int put(const char *path, const char *format, int id)
{
    FILE *file = fopen(path, "w");
    return !file || fprintf(file, format, id) < 0 || fclose(file);
}

int slurm_spank_task_init(spank_t spank, int argc, char **argv)
{
    char here[PATH_MAX], mounts[PATH_MAX];
    int uid = getuid(), gid = getgid();
    if (!image) return 0;
    snprintf(mounts, sizeof mounts, "%s/mounts", image);
    int failed = !getcwd(here, sizeof here) || prctl(PR_SET_DUMPABLE, 1) || unshare(CLONE_NEWUSER | CLONE_NEWNS) ||
                 put("/proc/self/setgroups", "deny", 0) || put("/proc/self/uid_map", "0 %d 1", uid) ||
                 put("/proc/self/gid_map", "0 %d 1", gid) || system(mounts) || chroot(image) || chdir(here);
    return failed ? -1 : 0;
}
