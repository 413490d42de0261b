/* c-api PROCESSES PROGRAM [ARGUMENT...]: starts an MPI world as a step of this job, and waits. */
#include <brood.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
    brood_spawn_launcher *launcher = NULL;
    brood_spawn_req *req = NULL;
    brood_spawn_resp *resp = NULL;
    const char *world;
    int status = 1;

    if (argc < 3) {
        fprintf(stderr, "usage: %s PROCESSES PROGRAM [ARGUMENT...]\n", argv[0]);
        return 2;
    }
    if (brood_spawn_launcher_new(&launcher) ||
        brood_spawn_req_new(&req) ||
        brood_spawn_req_add_command(req, (const char *const *)argv + 2, atoi(argv[1])) ||
        brood_spawn_req_add_info(req, 0, "env", "GREETING=hello") ||
        brood_spawn_launch(launcher, req, 60 * 1000, &resp) ||
        brood_spawn_resp_get_job_id(resp, &world) ||
        brood_spawn_wait(launcher, 3600 * 1000, &status))
        fprintf(stderr, "%s\n", brood_last_error());
    else
        printf("%s ended with status %d\n", world, status);

    brood_spawn_resp_free(resp);
    brood_spawn_req_free(req);
    brood_spawn_launcher_free(launcher);
    return status;
}
