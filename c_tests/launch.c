/* Launches through the real srun. Runs in a job of two nodes, in the directory that holds `rank`. */
#include "check.h"
#include <errno.h>
#include <fnmatch.h>
#include <sys/wait.h>

static brood_spawn_launcher *launcher;
static brood_spawn_req *req;
static brood_spawn_resp *resp;

static void begin(const char *const *argv, int processes)
{
    resp = NULL;
    OK(brood_spawn_launcher_new(&launcher));
    OK(brood_spawn_req_new(&req));
    OK(brood_spawn_req_add_command(req, argv, processes));
    OK(brood_spawn_req_add_preput(req, "greeting", "hello"));
}

static void end(void)
{
    brood_spawn_resp_free(resp);
    brood_spawn_req_free(req);
    brood_spawn_launcher_free(launcher);
    CHECK(waitpid(-1, NULL, WNOHANG) == -1 && errno == ECHILD);
}

static void ends_with(int wanted)
{
    int status = -1;
    OK(brood_spawn_wait(launcher, PATIENCE, &status));
    CHECK(status == wanted);
}

static void rank_saw(int rank, const char *pattern)
{
    char name[32], text[2048] = "";
    const char *job;
    sprintf(name, "rank.%d", rank);
    CHECK(readlink(name, text, sizeof text - 1) > 0 && !unlink(name));
    OK(brood_spawn_resp_get_job_id(resp, &job));
    CHECK(!strncmp(text, job, strlen(job)) && !fnmatch(pattern, text + strlen(job), 0));
}

static int has(const char *const *list, const char *pattern)
{
    while (*list && fnmatch(pattern, *list, 0)) list++;
    return *list != NULL;
}

static void a_plan_shows_the_command_line_environment_and_multi_prog_file(void)
{
    brood_spawn_plan *plan;
    const char *const *list, *text;
    begin(ARGV("a"), 2);
    OK(brood_spawn_req_add_command(req, ARGV("b"), 3));
    OK(brood_spawn_launcher_set(launcher, BROOD_SPAWN_JOB, "77"));
    OK(brood_spawn_launcher_set(launcher, BROOD_SPAWN_SRUN, "/opt/srun"));
    OK(brood_spawn_launcher_set(launcher, BROOD_SPAWN_EXECUTABLE, "/a b/brood"));
    OK(brood_spawn_launcher_set(launcher, BROOD_SPAWN_SRUN_OPTION, "--label"));
    OK(brood_spawn_plan_new(launcher, req, &plan));
    OK(brood_spawn_plan_get_argv(plan, &list));
    SAME(list[0], "/opt/srun");
    CHECK(has(list, "--jobid=77") && has(list, "--ntasks=5") && has(list, "--label") && has(list, "--multi-prog"));
    OK(brood_spawn_plan_get_env(plan, &list));
    CHECK(has(list, "COLOUR=red") && getenv("SLURM_NTASKS") && !has(list, "SLURM_NTASKS=*"));
    OK(brood_spawn_plan_get_multi_prog(plan, &text));
    SAME(text, "0-1 /a\\ b/brood exec\n2-4 /a\\ b/brood exec\n");
    brood_spawn_plan_free(plan);
    end();
}

static void an_impossible_request_is_refused_before_srun(void)
{
    begin(ARGV("true"), 1);
    FAILS(brood_spawn_launcher_set(launcher, BROOD_SPAWN_JOB, "x"), BROOD_ERR_INVALID, "not a job id");
    FAILS(brood_spawn_launcher_set(launcher, 0, "x"), BROOD_ERR_INVALID, "setting");
    OK(brood_spawn_req_add_info(req, 0, "host", "n[1-2]"));
    FAILS(brood_spawn_launch(launcher, req, PATIENCE, &resp), BROOD_ERR_INVALID, "needs libslurm");
    OK(brood_spawn_req_add_command(req, ARGV("true"), 2147483647));
    FAILS(brood_spawn_launch(launcher, req, PATIENCE, &resp), BROOD_ERR_INVALID, "impossible size");
    end();
}

static void one_command_gets_awkward_arguments_and_the_preput(void)
{
    uint64_t seq;
    int status;
    begin(ARGV("./rank", AWKWARD), 3);
    OK(brood_spawn_req_set_seq(req, 42));
    OK(brood_spawn_launch(launcher, req, PATIENCE, &resp));
    CHECK(!brood_spawn_resp_get_seq(resp, &seq) && seq == 42);
    CHECK(!brood_spawn_resp_get_status(resp, &status) && status == BROOD_OK);
    ends_with(0);
    for (int rank = 0; rank < 3; rank++) rank_saw(rank, " size=3 app=0 hello red n[12]");
    end();
}

static void several_commands_form_one_world_under_their_own_keys(void)
{
    const int *codes, wanted[] = {BROOD_OK, BROOD_OK, BROOD_OK, BROOD_ERR_LAUNCH};
    size_t count;
    begin(ARGV("./rank", AWKWARD), 1);
    OK(brood_spawn_req_add_info(req, 0, "host", "n2"));
    OK(brood_spawn_req_add_command(req, ARGV("./rank", AWKWARD), 3));
    OK(brood_spawn_req_add_info(req, 1, "host", "n1"));
    OK(brood_spawn_req_add_info(req, 1, "env", "COLOUR=blue"));
    OK(brood_spawn_req_add_info(req, 1, "soft", "1:2"));
    OK(brood_spawn_launch(launcher, req, -1, &resp));
    OK(brood_spawn_resp_get_error_codes(resp, &codes, &count));
    CHECK(count == COUNT(wanted) && !memcmp(codes, wanted, sizeof wanted));
    ends_with(0);
    rank_saw(0, " size=3 app=0 hello red n2");
    rank_saw(1, " size=3 app=1 hello blue n1");
    rank_saw(2, " size=3 app=1 hello blue n1");
    end();
}

static void *launch_an_exit(void *thread)
{
    char script[16];
    brood_spawn_req *own;
    brood_spawn_resp *answer;
    sprintf(script, "exit %d", (int)(intptr_t)thread);
    OK(brood_spawn_req_new(&own));
    OK(brood_spawn_req_add_command(own, ARGV("sh", "-c", script), 1));
    OK(brood_spawn_launch(launcher, own, PATIENCE, &answer));
    brood_spawn_resp_free(answer);
    brood_spawn_req_free(own);
    return NULL;
}

static void steps_outlive_their_threads_and_the_wait_gives_the_highest_status(void)
{
    begin(ARGV("unused"), 1);
    on_threads(launch_an_exit);
    ends_with(THREADS - 1);
    ends_with(0);
    end();
}

static void a_missing_program_host_or_srun_is_named(void)
{
    begin(ARGV("/no/program"), 2);
    FAILS(brood_spawn_launch(launcher, req, PATIENCE, &resp), BROOD_ERR_LAUNCH, "no such program");
    OK(brood_spawn_req_add_info(req, 0, "host", "n9"));
    FAILS(brood_spawn_launch(launcher, req, PATIENCE, &resp), BROOD_ERR_LAUNCH, "srun exited with status");
    OK(brood_spawn_launcher_set(launcher, BROOD_SPAWN_SRUN, "/no/srun"));
    FAILS(brood_spawn_launch(launcher, req, PATIENCE, &resp), BROOD_ERR_LAUNCH, "cannot run /no/srun");
    CHECK(!resp);
    end();
}

static void a_launch_that_never_starts_ends_at_its_deadline(void)
{
    begin(ARGV("true"), 1);
    OK(brood_spawn_launcher_set(launcher, BROOD_SPAWN_SRUN, "./stuck-srun"));
    FAILS(brood_spawn_launch(launcher, req, 10, &resp), BROOD_ERR_TIMEOUT, "did not start in time");
    end();
}

/* Each rank holds a shared lock on the file `held` for as long as it lives. */
static void launch_holders(void)
{
    begin(ARGV("sh", "-c", "exec 9>held; flock -s 9; echo >ready; exec sleep 1000"), 1);
    OK(brood_spawn_launch(launcher, req, PATIENCE, &resp));
    CHECK(!system("timeout 120 cat ready >/dev/null && ! flock -n held true"));
}

static void the_wait_terminates_at_its_deadline(void)
{
    int status = -1;
    launch_holders();
    FAILS(brood_spawn_wait(launcher, 10, &status), BROOD_ERR_TIMEOUT, "terminated");
    CHECK(status == -1 && !system("flock -w 120 held true"));
    end();
}

static void freeing_the_launcher_terminates_its_steps(void)
{
    launch_holders();
    end();
    CHECK(!system("flock -w 120 held true"));
}

int main(void)
{
    CHECK(!setenv("COLOUR", "red", 1));
    int files = entries_in(".") + entries_in("/tmp") + entries_in("/dev/shm");
    RUN(a_plan_shows_the_command_line_environment_and_multi_prog_file);
    RUN(an_impossible_request_is_refused_before_srun);
    RUN(one_command_gets_awkward_arguments_and_the_preput);
    RUN(several_commands_form_one_world_under_their_own_keys);
    RUN(steps_outlive_their_threads_and_the_wait_gives_the_highest_status);
    RUN(a_missing_program_host_or_srun_is_named);
    RUN(a_launch_that_never_starts_ends_at_its_deadline);
    RUN(the_wait_terminates_at_its_deadline);
    RUN(freeing_the_launcher_terminates_its_steps);
    CHECK(entries_in(".") + entries_in("/tmp") + entries_in("/dev/shm") == files);
    puts("ok no_file_is_left");
    CHECK(!system("timeout 120 sh -c 'while squeue -hs | grep -q .; do sleep 0.1; done'"));
    puts("ok no_step_is_left");
    return 0;
}
