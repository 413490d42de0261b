/* hard_to_read WHAT: a rank that is in some state until the file "go" exists, and then checks that it is unharmed. */
#include "plain_check.h"
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

static int ends[2];
static char text[1 << 20];
static volatile sig_atomic_t caught;

static int await_go(void *unused)
{
    while (access("go", F_OK)) usleep(20000);
    return 0;
}

/* Linux fails this call with EINTR after a stop. */
static void *poll_once(void *unused)
{
    struct epoll_event event = {.events = EPOLLHUP};
    int set = epoll_create1(0);
    CHECK(epoll_ctl(set, EPOLL_CTL_ADD, ends[0], &event) == 0);
    CHECK(epoll_wait(set, &event, 1, -1) == 1);
    return NULL;
}

/* And it cuts this one short. */
static void *write_once(void *unused)
{
    CHECK(write(ends[1], text, sizeof text) == sizeof text);
    close(ends[1]);
    return NULL;
}

static void count(int signal) { caught++; }

static void *count_signals(void *unused)
{
    signal(SIGRTMIN, count);
    for (int sent = 1; access("go", F_OK); sent++) CHECK(raise(SIGRTMIN) == 0 && caught == sent);
    return NULL;
}

/* Kills whoever is found tracing the main thread. */
static void *kill_tracer(void *unused)
{
    while (access("go", F_OK)) {
        char status[4096] = "";
        int file = open("/proc/self/status", O_RDONLY);
        CHECK(read(file, status, sizeof status - 1) > 0);
        close(file);
        int tracer = atoi(strstr(status, "TracerPid:") + strlen("TracerPid:"));
        if (tracer) kill(tracer, SIGKILL);
    }
    return NULL;
}

int main(int argc, char **argv)
{
    pthread_t threads[3];
    int started = 0;
    if (!strcmp(argv[1], "busy")) {
        CHECK(pipe(ends) == 0);
        pthread_create(&threads[started++], NULL, poll_once, NULL);
        pthread_create(&threads[started++], NULL, write_once, NULL);
        pthread_create(&threads[started++], NULL, count_signals, NULL);
        await_go(NULL);
        while (read(ends[0], text, sizeof text) > 0) {}
    } else if (!strcmp(argv[1], "killer")) {
        /* The main thread is slow to stop, as it gives way to the other on their one CPU. */
        cpu_set_t here;
        CPU_ZERO(&here);
        CPU_SET(sched_getcpu(), &here);
        CHECK(sched_setaffinity(0, sizeof here, &here) == 0);
        pthread_create(&threads[started++], NULL, kill_tracer, NULL);
        CHECK(sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){0}) == 0);
    } else if (!strcmp(argv[1], "private")) {
        prctl(PR_SET_DUMPABLE, 0);
    } else if (!strcmp(argv[1], "uninterruptible")) {
        CHECK(clone(await_go, text + sizeof text, CLONE_VFORK | SIGCHLD, NULL) > 0 && wait(NULL) > 0);
    } else if (!strcmp(argv[1], "traced")) {
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
        if (fork() == 0) {
            prctl(PR_SET_NAME, "gdb");
            CHECK(ptrace(PTRACE_SEIZE, getppid(), 0, 0) == 0);
            return await_go(NULL);
        }
    }
    await_go(NULL);
    while (started) pthread_join(threads[--started], NULL);
    return 0;
}
