/* Requests, responses and the pending table. */
#include "check.h"

static const char *const awkward[] = {"prog", AWKWARD, NULL};
static const int codes[] = {0, -1, 2147483647};

static brood_spawn_req *sample_request(void)
{
    brood_spawn_req *req;
    OK(brood_spawn_req_new(&req));
    OK(brood_spawn_req_set_seq(req, UINT64_MAX));
    OK(brood_spawn_req_add_command(req, awkward, 3));
    OK(brood_spawn_req_add_command(req, ARGV("second"), 1));
    OK(brood_spawn_req_add_info(req, 1, "wdir", "/a b"));
    OK(brood_spawn_req_add_preput(req, "port", "x=y;z"));
    return req;
}

static void check_request(brood_spawn_req *req)
{
    const char *key, *value;
    uint64_t seq;
    int processes;
    size_t i;
    CHECK(!brood_spawn_req_get_seq(req, &seq) && seq == UINT64_MAX);
    CHECK(!brood_spawn_req_get_command(req, 0, &processes) && processes == 3);
    CHECK(!brood_spawn_req_get_command(req, 1, &processes) && processes == 1);
    FAILS(brood_spawn_req_get_command(req, 2, &processes), BROOD_ERR_NOT_FOUND, "command 2");
    for (i = 0; awkward[i]; i++) CHECK(!brood_spawn_req_get_arg(req, 0, i, &value) && !strcmp(value, awkward[i]));
    FAILS(brood_spawn_req_get_arg(req, 0, i, &value), BROOD_ERR_NOT_FOUND, "argument");
    FAILS(brood_spawn_req_get_info(req, 0, 0, &key, &value), BROOD_ERR_NOT_FOUND, "info key");
    CHECK(!brood_spawn_req_get_info(req, 1, 0, &key, &value) && !strcmp(key, "wdir") && !strcmp(value, "/a b"));
    CHECK(!brood_spawn_req_get_preput(req, 0, &key, &value) && !strcmp(key, "port") && !strcmp(value, "x=y;z"));
    brood_spawn_req_free(req);
}

static brood_spawn_resp *sample_response(void)
{
    brood_spawn_resp *resp;
    OK(brood_spawn_resp_new(7, -3, "job", codes, COUNT(codes), &resp));
    return resp;
}

static void check_response(brood_spawn_resp *resp)
{
    const char *job;
    const int *got;
    size_t count;
    uint64_t seq;
    int status;
    CHECK(!brood_spawn_resp_get_seq(resp, &seq) && seq == 7);
    CHECK(!brood_spawn_resp_get_status(resp, &status) && status == -3);
    CHECK(!brood_spawn_resp_get_job_id(resp, &job) && !strcmp(job, "job"));
    OK(brood_spawn_resp_get_error_codes(resp, &got, &count));
    CHECK(count == COUNT(codes) && !memcmp(got, codes, sizeof codes));
    brood_spawn_resp_free(resp);
}

/* Each piece gets a block of its own size, so that valgrind sees a read past its end. */
#define ONLY_THE_WHOLE_UNPACKS(type, sample, check)                                      \
    type *original = sample(), *copy = NULL;                                             \
    void *data;                                                                          \
    size_t size;                                                                         \
    OK(type##_pack(original, &data, &size));                                             \
    for (size_t length = 0; length <= size + 1; length++) {                              \
        char *piece = calloc(length ? length : 1, 1);                                    \
        memcpy(piece, data, length < size ? length : size);                              \
        if (length != size) CHECK(type##_unpack(piece, length, &copy) == BROOD_ERR_MALFORMED && !copy); \
        free(piece);                                                                     \
    }                                                                                    \
    OK(type##_unpack(data, size, &copy));                                                \
    free(data);                                                                          \
    check(original);                                                                     \
    check(copy)

static void a_request_unpacks_whole_and_never_truncated(void)
{
    ONLY_THE_WHOLE_UNPACKS(brood_spawn_req, sample_request, check_request);
}

static void a_response_unpacks_whole_and_never_truncated(void)
{
    ONLY_THE_WHOLE_UNPACKS(brood_spawn_resp, sample_response, check_response);
}

static void a_huge_count_or_the_wrong_kind_is_malformed(void)
{
    static const char huge[] = "brd?\1\0\xff\xff\xff\xff\xff\xff\xff\x7f";
    brood_spawn_req *req;
    brood_spawn_resp *resp;
    FAILS(brood_spawn_req_unpack(huge, sizeof huge - 1, &req), BROOD_ERR_MALFORMED, "truncated");
    FAILS(brood_spawn_resp_unpack(huge, sizeof huge - 1, &resp), BROOD_ERR_MALFORMED, "not a packed");
}

static void bad_arguments_are_errors_that_change_nothing(void)
{
    brood_spawn_req *req = sample_request(), *copy;
    brood_spawn_resp *resp;
    const char *key = NULL;
    FAILS(brood_spawn_req_add_command(NULL, awkward, 1), BROOD_ERR_INVALID, "`req` is NULL");
    FAILS(brood_spawn_req_add_command(req, NULL, 1), BROOD_ERR_INVALID, "`argv`");
    FAILS(brood_spawn_req_add_command(req, ARGV(NULL), 1), BROOD_ERR_INVALID, "`argv[0]`");
    FAILS(brood_spawn_req_add_command(req, awkward, 0), BROOD_ERR_INVALID, "1 or more");
    FAILS(brood_spawn_req_add_info(req, 2, "a", "b"), BROOD_ERR_NOT_FOUND, "command 2");
    FAILS(brood_spawn_req_add_info(req, 0, "a", NULL), BROOD_ERR_INVALID, "`value`");
    FAILS(brood_spawn_req_get_preput(req, 0, &key, NULL), BROOD_ERR_INVALID, "`value`");
    FAILS(brood_spawn_req_unpack(NULL, 1, &copy), BROOD_ERR_INVALID, "`data`");
    FAILS(brood_spawn_resp_new(1, 0, "", codes, SIZE_MAX, &resp), BROOD_ERR_INVALID, "length");
    FAILS(brood_spawn_req_send(req, -1, 0), BROOD_ERR_INVALID, "not a Unix stream socket");
    CHECK(!key);
    check_request(req);
    brood_spawn_req_free(NULL);
    SAME(brood_strerror(BROOD_ERR_TIMEOUT), "timed out");
    SAME(brood_strerror(-1), "unknown result code");
}

static void messages_cross_a_socket_from_the_expected_user_only(void)
{
    brood_spawn_req *req = sample_request(), *got = NULL;
    brood_spawn_resp *resp = sample_response(), *answer;
    int fds[2];
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, fds));
    OK(brood_spawn_req_send(req, fds[0], PATIENCE));
    OK(brood_spawn_resp_send(resp, fds[0], -1));
    FAILS(brood_spawn_req_recv(fds[1], geteuid() + 1, PATIENCE, &got), BROOD_ERR_PERMISSION, "refused");
    OK(brood_spawn_req_recv(fds[1], geteuid(), PATIENCE, &got));
    FAILS(brood_spawn_resp_recv(fds[1], geteuid() + 1, 0, &answer), BROOD_ERR_PERMISSION, "refused");
    OK(brood_spawn_resp_recv(fds[1], geteuid(), 0, &answer));
    check_request(got);
    check_response(answer);
    check_request(req);
    check_response(resp);
    close(fds[0]);
    close(fds[1]);
}

static void a_silent_a_deaf_and_a_closed_peer_are_errors(void)
{
    brood_spawn_req *req = sample_request(), *got;
    int fds[2], result;
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, fds));
    CHECK(write(fds[0], "\0\0\0\5br", 6) == 6);
    FAILS(brood_spawn_req_recv(fds[1], geteuid(), 10, &got), BROOD_ERR_TIMEOUT, "timed out");
    CHECK(write(fds[0], "\xff\xff\xff\xff", 4) == 4);
    FAILS(brood_spawn_req_recv(fds[1], geteuid(), 10, &got), BROOD_ERR_MALFORMED, "over the limit");
    do result = brood_spawn_req_send(req, fds[0], 10);
    while (result == BROOD_OK);
    CHECK(result == BROOD_ERR_TIMEOUT);
    close(fds[1]);
    FAILS(brood_spawn_req_send(req, fds[0], -1), BROOD_ERR_UNREACHABLE, "closed");
    FAILS(brood_spawn_req_recv(fds[0], geteuid(), -1, &got), BROOD_ERR_UNREACHABLE, "closed");
    close(fds[0]);
    brood_spawn_req_free(req);
}

static brood_pending *pending;
static brood_spawn_launcher *launcher;
enum { EACH = 100 };

static void *enqueue_many(void *unused)
{
    SAME(brood_last_error(), "");
    for (int i = 0; i < EACH; i++) {
        uint64_t seq;
        OK(brood_spawn_seq_next(launcher, &seq));
        OK(brood_pending_enqueue(pending, seq, 1000 + seq, -seq, "n1"));
    }
    return unused;
}

static void what_threads_enqueue_comes_out_once(void)
{
    int fd, rank;
    char *node;
    OK(brood_pending_new(&pending));
    OK(brood_spawn_launcher_new(&launcher));
    on_threads(enqueue_many);
    FAILS(brood_pending_enqueue(pending, 1, 0, 0, ""), BROOD_ERR_DUPLICATE, "request 1");
    FAILS(brood_pending_dequeue(pending, 1, &fd, &rank, NULL), BROOD_ERR_INVALID, "`from_node`");
    for (int seq = THREADS * EACH; seq > 0; seq--) {
        OK(brood_pending_dequeue(pending, seq, &fd, &rank, &node));
        CHECK(fd == 1000 + seq && rank == -seq && !strcmp(node, "n1"));
        free(node);
        FAILS(brood_pending_dequeue(pending, seq, &fd, &rank, &node), BROOD_ERR_NOT_FOUND, "not pending");
    }
    OK(brood_pending_enqueue(pending, 1, 0, 0, "left for the free"));
    brood_pending_free(pending);
    brood_spawn_launcher_free(launcher);
}

int main(void)
{
    RUN(a_request_unpacks_whole_and_never_truncated);
    RUN(a_response_unpacks_whole_and_never_truncated);
    RUN(a_huge_count_or_the_wrong_kind_is_malformed);
    RUN(bad_arguments_are_errors_that_change_nothing);
    RUN(messages_cross_a_socket_from_the_expected_user_only);
    RUN(a_silent_a_deaf_and_a_closed_peer_are_errors);
    RUN(what_threads_enqueue_comes_out_once);
    return 0;
}
