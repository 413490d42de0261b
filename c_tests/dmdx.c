/* Two trackers, joined by a socket pair, on a clock that the test moves. */
#include "check.h"

/* The asker believes in more than the owner has, so that either can refuse. */
enum { ASKER, OWNER, RANKS = 1000 };

static struct node {
    brood_dmdx *dmdx;
    int fd, broken;
} nodes[2];
static uint64_t clock_ms;
static char message[256];

struct get {
    int calls, status;
    char data[32];
};

static int send_to(void *context, uint32_t node, const void *bytes, size_t size)
{
    struct node *self = context;
    CHECK(&nodes[!node] == self);
    return self->broken || write(self->fd, bytes, size) != (ssize_t)size;
}

static brood_result resolve(void *context, const char *nspace, uint32_t rank, uint32_t *node)
{
    (void)context;
    *node = OWNER;
    return !strcmp(nspace, "unheard of") ? BROOD_ERR_NAMESPACE : rank > RANKS ? BROOD_ERR_RANK : BROOD_OK;
}

static void serve(void *context, uint32_t node, uint64_t seq, const char *nspace, uint32_t rank)
{
    char data[32];
    int status = strcmp(nspace, "world") ? BROOD_ERR_NAMESPACE : rank >= RANKS ? BROOD_ERR_RANK : BROOD_OK;
    int size = sprintf(data, "rank %u", rank);
    OK(brood_dmdx_reply(((struct node *)context)->dmdx, node, seq, status, data, size));
}

static uint64_t now(void *context)
{
    (void)context;
    return clock_ms;
}

static const brood_dmdx_ops ops = {send_to, resolve, serve, now};

static void note(void *arg, brood_result status, const void *data, size_t size)
{
    struct get *get = arg;
    __atomic_add_fetch(&get->calls, 1, __ATOMIC_RELAXED);
    get->status = status;
    CHECK(size < sizeof get->data && (status == BROOD_OK || (!data && !size)));
    if (size) memcpy(get->data, data, size);
}

static void join(void)
{
    int fds[2];
    CHECK(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, fds));
    clock_ms = 500;
    for (int i = 0; i < 2; i++) {
        nodes[i] = (struct node){.fd = fds[i]};
        OK(brood_dmdx_new(&ops, &nodes[i], 0, &nodes[i].dmdx));
    }
}

static void part(void)
{
    for (int i = 0; i < 2; i++) {
        brood_dmdx_free(nodes[i].dmdx);
        close(nodes[i].fd);
    }
}

/* Processes what has come for a node, and gives the number of messages. */
static int pump(int node)
{
    char bytes[256];
    int count = 0;
    for (ssize_t size; (size = recv(nodes[node].fd, bytes, sizeof bytes, MSG_DONTWAIT)) > 0; count++)
        OK(brood_dmdx_process(nodes[node].dmdx, !node, bytes, size));
    return count;
}

/* Takes a node's next message into `message` instead. */
static size_t intercept(int node)
{
    ssize_t size = recv(nodes[node].fd, message, sizeof message, MSG_DONTWAIT);
    CHECK(size > 0);
    return size;
}

#define ASK(nspace, rank, get) OK(brood_dmdx_get(nodes[ASKER].dmdx, nspace, rank, 0, note, get))
#define ENDED(get, code) CHECK((get).calls == 1 && (get).status == (code))

static void gets_for_one_rank_share_a_fetch(void)
{
    struct get first = {0}, second = {0};
    join();
    ASK("world", 3, &first);
    ASK("world", 3, &second);
    CHECK(pump(OWNER) == 1 && !first.calls && pump(ASKER) == 1);
    part();
    ENDED(first, BROOD_OK);
    ENDED(second, BROOD_OK);
    SAME(first.data, "rank 3");
    SAME(second.data, "rank 3");
}

static void either_side_refuses_a_wrong_namespace_or_rank(void)
{
    struct get gets[4] = {{0}};
    join();
    ASK("unheard of", 0, &gets[0]);
    ASK("another", 0, &gets[1]);
    ASK("world", RANKS + 1, &gets[2]);
    ASK("world", RANKS, &gets[3]);
    CHECK(pump(OWNER) == 2 && pump(ASKER) == 2);
    part();
    for (int i = 0; i < 4; i++) ENDED(gets[i], i < 2 ? BROOD_ERR_NAMESPACE : BROOD_ERR_RANK);
}

static void a_failed_send_ends_the_get_and_the_next_one_works(void)
{
    struct get failed = {0}, next = {0};
    join();
    nodes[ASKER].broken = 1;
    ASK("world", 0, &failed);
    nodes[ASKER].broken = 0;
    ASK("world", 0, &next);
    CHECK(pump(OWNER) == 1 && pump(ASKER) == 1);
    part();
    ENDED(failed, BROOD_ERR_UNREACHABLE);
    ENDED(next, BROOD_OK);
}

static void a_damaged_request_or_reply_ends_its_get(void)
{
    struct get request = {0}, reply = {0};
    join();
    brood_dmdx *asker = nodes[ASKER].dmdx, *owner = nodes[OWNER].dmdx;
    ASK("world", 0, &request);
    FAILS(brood_dmdx_process(owner, ASKER, message, intercept(OWNER) - 1), BROOD_ERR_MALFORMED, "request");
    CHECK(pump(ASKER) == 1);
    ASK("world", 0, &reply);
    CHECK(pump(OWNER) == 1);
    FAILS(brood_dmdx_process(asker, OWNER, "junk", 4), BROOD_ERR_MALFORMED, "not a direct-modex");
    CHECK(!reply.calls);
    OK(brood_dmdx_process(asker, OWNER, message, intercept(ASKER) - 1));
    part();
    ENDED(request, BROOD_ERR_MALFORMED);
    ENDED(reply, BROOD_ERR_MALFORMED);
}

static void a_repeated_reply_is_dropped(void)
{
    struct get get = {0}, later = {0};
    join();
    ASK("world", 0, &get);
    CHECK(pump(OWNER) == 1);
    size_t size = intercept(ASKER);
    OK(brood_dmdx_process(nodes[ASKER].dmdx, OWNER, message, size));
    ASK("world", 0, &later);
    OK(brood_dmdx_process(nodes[ASKER].dmdx, OWNER, message, size));
    part();
    ENDED(get, BROOD_OK);
    ENDED(later, BROOD_ERR_SHUTDOWN);
}

static uint64_t sweep_at(uint64_t time)
{
    clock_ms = time;
    OK(brood_dmdx_sweep(nodes[ASKER].dmdx));
    OK(brood_dmdx_next_deadline(nodes[ASKER].dmdx, &time));
    return time;
}

static void a_get_times_out_after_its_own_limit_or_ten_seconds(void)
{
    struct get usual = {0}, hasty = {0};
    join();
    ASK("world", 0, &usual);
    OK(brood_dmdx_get(nodes[ASKER].dmdx, "world", 0, 100, note, &hasty));
    CHECK(sweep_at(599) == 600 && !hasty.calls);
    CHECK(sweep_at(600) == 10500 && hasty.calls);
    CHECK(sweep_at(10499) == 10500 && !usual.calls);
    CHECK(sweep_at(10500) == UINT64_MAX);
    CHECK(pump(OWNER) == 1 && pump(ASKER) == 1);
    part();
    ENDED(usual, BROOD_ERR_TIMEOUT);
    ENDED(hasty, BROOD_ERR_TIMEOUT);
}

static void the_default_clock_is_the_monotonic_one(void)
{
    const brood_dmdx_ops clockless = {send_to, resolve, serve, NULL};
    struct get get = {0};
    struct timespec times[2];
    uint64_t deadline;
    join();
    brood_dmdx_free(nodes[ASKER].dmdx);
    OK(brood_dmdx_new(&clockless, &nodes[ASKER], 1000000, &nodes[ASKER].dmdx));
    clock_gettime(CLOCK_MONOTONIC, &times[0]);
    ASK("world", 0, &get);
    clock_gettime(CLOCK_MONOTONIC, &times[1]);
    OK(brood_dmdx_next_deadline(nodes[ASKER].dmdx, &deadline));
    time_t asked = deadline / 1000 - 1000;
    CHECK(times[0].tv_sec <= asked && asked <= times[1].tv_sec);
    part();
}

static void ask_again(void *arg, brood_result status, const void *data, size_t size)
{
    struct get *gets = arg;
    note(gets, status, data, size);
    CHECK(brood_dmdx_get(nodes[ASKER].dmdx, "world", 1, 0, note, gets + 1) == status);
}

static void a_callback_may_ask_again_but_not_during_the_free(void)
{
    struct get gets[4] = {{0}};
    join();
    OK(brood_dmdx_get(nodes[ASKER].dmdx, "world", 0, 0, ask_again, gets));
    CHECK(pump(OWNER) == 1 && pump(ASKER) == 1);
    OK(brood_dmdx_get(nodes[ASKER].dmdx, "world", 2, 0, ask_again, gets + 2));
    part();
    ENDED(gets[0], BROOD_OK);
    ENDED(gets[1], BROOD_ERR_SHUTDOWN);
    ENDED(gets[2], BROOD_ERR_SHUTDOWN);
    CHECK(!gets[3].calls);
}

static void free_the_asker(void *arg, brood_result status, const void *data, size_t size)
{
    brood_dmdx_free(nodes[ASKER].dmdx);
    nodes[ASKER].dmdx = NULL;
    note(arg, status, data, size);
}

static void a_callback_may_free_its_tracker(void)
{
    struct get gets[3] = {{0}};
    join();
    OK(brood_dmdx_get(nodes[ASKER].dmdx, "world", 0, 0, free_the_asker, gets));
    ASK("world", 0, &gets[1]);
    CHECK(pump(OWNER) == 1);
    ASK("world", 1, &gets[2]);
    CHECK(pump(ASKER) == 1 && !nodes[ASKER].dmdx);
    part();
    for (int i = 0; i < 3; i++) ENDED(gets[i], i < 2 ? BROOD_OK : BROOD_ERR_SHUTDOWN);
}

static void bad_arguments_are_errors_and_call_nothing_back(void)
{
    struct get get = {0};
    brood_dmdx *dmdx;
    join();
    FAILS(brood_dmdx_new(&(brood_dmdx_ops){0}, NULL, 0, &dmdx), BROOD_ERR_INVALID, "ops->send");
    FAILS(brood_dmdx_get(NULL, "world", 0, 0, note, &get), BROOD_ERR_INVALID, "`dmdx`");
    FAILS(brood_dmdx_get(nodes[ASKER].dmdx, NULL, 0, 0, note, &get), BROOD_ERR_INVALID, "`nspace`");
    FAILS(brood_dmdx_get(nodes[ASKER].dmdx, "world", 0, 0, NULL, &get), BROOD_ERR_INVALID, "`callback`");
    FAILS(brood_dmdx_reply(nodes[OWNER].dmdx, ASKER, 1, 99, NULL, 0), BROOD_ERR_INVALID, "status 99");
    part();
    CHECK(!get.calls);
}

static struct get crowd[THREADS][200];

static void *ask_and_pump(void *thread)
{
    for (size_t rank = 0; rank < COUNT(*crowd); rank++) {
        ASK("world", rank, &crowd[(intptr_t)thread][rank]);
        pump(OWNER);
        pump(ASKER);
        OK(brood_dmdx_sweep(nodes[ASKER].dmdx));
    }
    return NULL;
}

static void threads_share_the_trackers(void)
{
    char wanted[32];
    join();
    on_threads(ask_and_pump);
    part();
    for (size_t rank = 0; rank < COUNT(*crowd); rank++) {
        sprintf(wanted, "rank %zu", rank);
        for (int thread = 0; thread < THREADS; thread++) {
            ENDED(crowd[thread][rank], BROOD_OK);
            SAME(crowd[thread][rank].data, wanted);
        }
    }
}

int main(void)
{
    RUN(gets_for_one_rank_share_a_fetch);
    RUN(either_side_refuses_a_wrong_namespace_or_rank);
    RUN(a_failed_send_ends_the_get_and_the_next_one_works);
    RUN(a_damaged_request_or_reply_ends_its_get);
    RUN(a_repeated_reply_is_dropped);
    RUN(a_get_times_out_after_its_own_limit_or_ten_seconds);
    RUN(the_default_clock_is_the_monotonic_one);
    RUN(a_callback_may_ask_again_but_not_during_the_free);
    RUN(a_callback_may_free_its_tracker);
    RUN(bad_arguments_are_errors_and_call_nothing_back);
    RUN(threads_share_the_trackers);
    return 0;
}
