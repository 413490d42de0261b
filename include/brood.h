/*
 * brood's C API: spawning MPI worlds as Slurm steps, and tracking direct modex.
 * Build with `pkg-config --cflags --libs brood`. SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * These rules hold for every call, unless it says otherwise.
 *
 * Results    A call returns BROOD_OK or an error code, and brood_last_error() then says why. Outputs
 *            come last, and a failed call leaves them alone. No panic or exception leaves a call.
 * Input      NULL and other bad input give BROOD_ERR_INVALID. An array of length 0 may be NULL.
 *            Strings end with NUL, and may be in any encoding. brood copies what it keeps.
 *            Unpacking and receiving allocate only in proportion to the bytes that are there.
 * State      Handles are opaque and independent. There is no global state and nothing to initialise:
 *            outside the handles there is only each thread's last message. brood starts no thread
 *            and sets no signal handler. Only a launch needs Slurm.
 * Ownership  Free each handle once, with its own _free, which ignores NULL. A const output is lent
 *            until its handle is changed or freed. Any other buffer or string is yours, for free().
 *            Descriptors stay yours.
 * Threads    Launchers, pending tables and trackers may be used by any number of threads at once.
 *            So may a request, a response or a plan, while no thread changes it. Do not free a handle
 *            that another thread is using, nor change the environment during a plan or a launch.
 * Callbacks  A callback runs on a thread that has called in, with no lock held. It may call back in,
 *            even to free its tracker. Its pointers last until it returns, which it must do: no
 *            longjmp and no exception.
 * Time       `timeout_ms` limits the whole call. As for poll(), a negative value is no limit.
 */

#ifndef BROOD_H
#define BROOD_H

/* Generated from src/capi by `make header`. */

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/**
 * For brood_spawn_launcher_set: the job to launch in. The default is $SLURM_JOB_ID.
 */
#define BROOD_SPAWN_JOB 1

/**
 * The path of srun. The default is the one on $PATH.
 */
#define BROOD_SPAWN_SRUN 2

/**
 * The path of the brood executable on the nodes. The default is bin/brood in the library's prefix.
 */
#define BROOD_SPAWN_EXECUTABLE 3

/**
 * One more argument for srun, such as "--label". Each is added to those before it.
 */
#define BROOD_SPAWN_SRUN_OPTION 4

/**
 * How long a get waits, unless the tracker or the get says otherwise.
 */
#define BROOD_DMDX_TIMEOUT_MS 10000

/**
 * Fetches a rank's data from the node that has it: direct modex. Thread-safe.
 */
typedef struct brood_dmdx brood_dmdx;

/**
 * Requests that await a response, by sequence number. Thread-safe.
 */
typedef struct brood_pending brood_pending;

/**
 * Launches requests as steps of a job, and owns those steps. Thread-safe.
 */
typedef struct brood_spawn_launcher brood_spawn_launcher;

/**
 * What a launch would run. It cannot be changed.
 */
typedef struct brood_spawn_plan brood_spawn_plan;

/**
 * A request to start one MPI world of one or more commands.
 */
typedef struct brood_spawn_req brood_spawn_req;

/**
 * How a spawn went. It cannot be changed.
 */
typedef struct brood_spawn_resp brood_spawn_resp;

/**
 * BROOD_OK, or one of the BROOD_ERR_ codes. A later release may add codes.
 */
typedef int brood_result;

/**
 * What a tracker needs of you. Each gets the `context` of brood_dmdx_new. Nodes are numbered as
 * you like.
 */
typedef struct brood_dmdx_ops {
    /**
     * Carries one whole message to brood_dmdx_process on `node`. Returns 0, or else it failed.
     */
    int (*send)(void *context, uint32_t node, const void *message, size_t size);
    /**
     * Finds a rank's node. Any result but BROOD_OK, such as BROOD_ERR_NAMESPACE or BROOD_ERR_RANK,
     * becomes the status of the get.
     */
    brood_result (*resolve)(void *context, const char *nspace, uint32_t rank, uint32_t *node);
    /**
     * `node` wants a local rank's data. Call brood_dmdx_reply with `node` and `seq`, now or later.
     */
    void (*serve)(void *context, uint32_t node, uint64_t seq, const char *nspace, uint32_t rank);
    /**
     * Milliseconds on a clock that never goes back. May be NULL, for CLOCK_MONOTONIC.
     */
    uint64_t (*now_ms)(void *context);
} brood_dmdx_ops;

/**
 * The end of a get. Unless `status` is BROOD_OK, `data` is NULL and `size` is 0.
 */
typedef void (*brood_dmdx_callback)(void *arg, brood_result status, const void *data, size_t size);

#define BROOD_OK 0

/**
 * An argument is NULL or out of range, or the request is impossible.
 */
#define BROOD_ERR_INVALID 1

/**
 * Bytes are not the message that they should be.
 */
#define BROOD_ERR_MALFORMED 2

/**
 * There is nothing at this index or under this sequence number, or a rank has no data.
 */
#define BROOD_ERR_NOT_FOUND 3

/**
 * The sequence number is in use.
 */
#define BROOD_ERR_DUPLICATE 4

/**
 * The time ran out.
 */
#define BROOD_ERR_TIMEOUT 5

/**
 * The sender is not the expected user.
 */
#define BROOD_ERR_PERMISSION 6

/**
 * The peer has closed the socket, or the transport could not send.
 */
#define BROOD_ERR_UNREACHABLE 7

/**
 * The namespace is unknown.
 */
#define BROOD_ERR_NAMESPACE 8

/**
 * The namespace has no such rank.
 */
#define BROOD_ERR_RANK 9

/**
 * The tracker is being freed.
 */
#define BROOD_ERR_SHUTDOWN 10

/**
 * A system call failed.
 */
#define BROOD_ERR_SYSTEM 11

/**
 * The processes could not be started.
 */
#define BROOD_ERR_LAUNCH 12

/**
 * A bug in brood.
 */
#define BROOD_ERR_INTERNAL 13

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * What a code means, in a few words. The string is static.
 */
const char *brood_strerror(brood_result result);

/**
 * Why this thread's last failed call failed, as a line that starts "brood: "; empty if none has.
 * The string lasts until the thread's next failed call.
 */
const char *brood_last_error(void);

/**
 * The library's release, such as "0.2.0". The string is static.
 */
const char *brood_version(void);

/**
 * Makes a request with no command and the sequence number 0.
 */
brood_result brood_spawn_req_new(struct brood_spawn_req **req);

void brood_spawn_req_free(struct brood_spawn_req *req);

/**
 * Sets the number that the response will carry.
 */
brood_result brood_spawn_req_set_seq(struct brood_spawn_req *req, uint64_t seq);

/**
 * Appends a command for the next `processes` ranks. `argv` starts with the program and ends with
 * NULL. Commands are numbered from 0.
 */
brood_result brood_spawn_req_add_command(struct brood_spawn_req *req,
                                         const char *const *argv,
                                         int processes);

/**
 * Appends one of MPI's info keys to a command: host, hosts, hostfile, wdir, path, env or soft.
 * Other keys are carried, and ignored. Of a key that is added twice, the last counts.
 */
brood_result brood_spawn_req_add_info(struct brood_spawn_req *req,
                                      size_t command,
                                      const char *key,
                                      const char *value);

/**
 * Appends a key that the children can get through PMI before their first fence.
 */
brood_result brood_spawn_req_add_preput(struct brood_spawn_req *req,
                                        const char *key,
                                        const char *value);

brood_result brood_spawn_req_get_seq(const struct brood_spawn_req *req, uint64_t *seq);

/**
 * Reads a command's size. This call and the next three give BROOD_ERR_NOT_FOUND past the end of
 * their list.
 */
brood_result brood_spawn_req_get_command(const struct brood_spawn_req *req,
                                         size_t command,
                                         int *processes);

/**
 * Reads a command's argv[index]. Index 0 is the program.
 */
brood_result brood_spawn_req_get_arg(const struct brood_spawn_req *req,
                                     size_t command,
                                     size_t index,
                                     const char **arg);

brood_result brood_spawn_req_get_info(const struct brood_spawn_req *req,
                                      size_t command,
                                      size_t index,
                                      const char **key,
                                      const char **value);

brood_result brood_spawn_req_get_preput(const struct brood_spawn_req *req,
                                        size_t index,
                                        const char **key,
                                        const char **value);

/**
 * Packs a request into at most 16 MiB, which every later release can unpack on any host.
 */
brood_result brood_spawn_req_pack(const struct brood_spawn_req *req, void **data, size_t *size);

/**
 * Makes a request from exactly the bytes of one.
 */
brood_result brood_spawn_req_unpack(const void *data, size_t size, struct brood_spawn_req **req);

/**
 * Sends a request on a Unix stream socket, blocking or not. Raises no SIGPIPE. After a failure,
 * part of the message may have been sent: close the socket.
 */
brood_result brood_spawn_req_send(const struct brood_spawn_req *req, int fd, int timeout_ms);

/**
 * Receives one request. Gives BROOD_ERR_PERMISSION, and reads nothing, unless the kernel says that
 * the user `sender` made the other end of the socket. After any other failure, part of a message
 * may have been read: close the socket.
 */
brood_result brood_spawn_req_recv(int fd, uid_t sender, int timeout_ms, struct brood_spawn_req **req);

/**
 * Makes a response, as for a request that you refuse. brood only carries these values.
 */
brood_result brood_spawn_resp_new(uint64_t seq,
                                  int status,
                                  const char *job_id,
                                  const int *error_codes,
                                  size_t count,
                                  struct brood_spawn_resp **resp);

void brood_spawn_resp_free(struct brood_spawn_resp *resp);

brood_result brood_spawn_resp_get_seq(const struct brood_spawn_resp *resp, uint64_t *seq);

brood_result brood_spawn_resp_get_status(const struct brood_spawn_resp *resp, int *status);

/**
 * After a launch, this is the new world's PMI job id, which is also its PMIx namespace.
 */
brood_result brood_spawn_resp_get_job_id(const struct brood_spawn_resp *resp, const char **job_id);

/**
 * After a launch, there is a code for each process asked for: BROOD_OK, or BROOD_ERR_LAUNCH for
 * one that the `soft` key left out.
 */
brood_result brood_spawn_resp_get_error_codes(const struct brood_spawn_resp *resp,
                                              const int **error_codes,
                                              size_t *count);

/**
 * This call and the next three work as those for a request do.
 */
brood_result brood_spawn_resp_pack(const struct brood_spawn_resp *resp, void **data, size_t *size);

brood_result brood_spawn_resp_unpack(const void *data, size_t size, struct brood_spawn_resp **resp);

brood_result brood_spawn_resp_send(const struct brood_spawn_resp *resp, int fd, int timeout_ms);

brood_result brood_spawn_resp_recv(int fd,
                                   uid_t sender,
                                   int timeout_ms,
                                   struct brood_spawn_resp **resp);

brood_result brood_spawn_launcher_new(struct brood_spawn_launcher **launcher);

/**
 * Terminates the steps that have not been waited for. They also end if your process does.
 */
void brood_spawn_launcher_free(struct brood_spawn_launcher *launcher);

/**
 * Sets one of the BROOD_SPAWN_ settings for later plans and launches.
 */
brood_result brood_spawn_launcher_set(struct brood_spawn_launcher *launcher,
                                      int setting,
                                      const char *value);

/**
 * Gives the launcher's next sequence number: 1, 2, 3 and so on.
 */
brood_result brood_spawn_seq_next(struct brood_spawn_launcher *launcher, uint64_t *seq);

/**
 * Checks a request and plans its srun, without running anything. A plan is for reading: the
 * commands are not in it, as they reach the ranks on a socket that only a launch provides.
 */
brood_result brood_spawn_plan_new(const struct brood_spawn_launcher *launcher,
                                  const struct brood_spawn_req *req,
                                  struct brood_spawn_plan **plan);

void brood_spawn_plan_free(struct brood_spawn_plan *plan);

/**
 * srun's arguments, up to a NULL. Their form may change between releases.
 */
brood_result brood_spawn_plan_get_argv(const struct brood_spawn_plan *plan, const char *const **argv);

/**
 * srun's own environment, as NAME=value up to a NULL.
 */
brood_result brood_spawn_plan_get_env(const struct brood_spawn_plan *plan, const char *const **env);

/**
 * The text of the multi-prog file; empty for a single command, which needs none.
 */
brood_result brood_spawn_plan_get_multi_prog(const struct brood_spawn_plan *plan, const char **text);

/**
 * Starts a request as a new step, and returns once every rank runs its program. The ranks get your
 * environment, working directory, standard output and standard error. After a failure, nothing of
 * the step is left. srun is a child of your process: leave it to brood to reap.
 */
brood_result brood_spawn_launch(struct brood_spawn_launcher *launcher,
                                const struct brood_spawn_req *req,
                                int timeout_ms,
                                struct brood_spawn_resp **resp);

/**
 * Waits for every step launched so far that no other call waits for, and for all that those have
 * spawned. `status` is the highest exit status of their sruns, or 0 if there is none. When the
 * time runs out, terminates the rest, which may take 12 s more, and gives BROOD_ERR_TIMEOUT.
 */
brood_result brood_spawn_wait(struct brood_spawn_launcher *launcher, int timeout_ms, int *status);

brood_result brood_pending_new(struct brood_pending **pending);

/**
 * Drops the remaining entries. It closes no descriptor.
 */
void brood_pending_free(struct brood_pending *pending);

/**
 * Notes who asked, or gives BROOD_ERR_DUPLICATE. brood only keeps these values: pass -1 or "" for
 * one that does not apply.
 */
brood_result brood_pending_enqueue(struct brood_pending *pending,
                                   uint64_t seq,
                                   int fd,
                                   int local_rank,
                                   const char *from_node);

/**
 * Takes an entry out, or gives BROOD_ERR_NOT_FOUND.
 */
brood_result brood_pending_dequeue(struct brood_pending *pending,
                                   uint64_t seq,
                                   int *fd,
                                   int *local_rank,
                                   char **from_node);

/**
 * Makes a tracker. `default_ms` is how long a get waits, or 0 for BROOD_DMDX_TIMEOUT_MS. `context`
 * may be NULL.
 */
brood_result brood_dmdx_new(const struct brood_dmdx_ops *ops,
                            void *context,
                            uint32_t default_ms,
                            struct brood_dmdx **dmdx);

/**
 * Ends every pending get with BROOD_ERR_SHUTDOWN. Calls that those callbacks make on this tracker
 * give the same code.
 */
void brood_dmdx_free(struct brood_dmdx *dmdx);

/**
 * Asks for a rank's data, waiting `limit_ms`, or the tracker's default for 0. If the result is
 * BROOD_OK, `callback` runs exactly once, perhaps before this returns; otherwise never. A failure
 * of `resolve` or `send` goes to the callback. Gets for one rank share one message, and each keeps
 * its own deadline. `arg` may be NULL.
 */
brood_result brood_dmdx_get(struct brood_dmdx *dmdx,
                            const char *nspace,
                            uint32_t rank,
                            uint32_t limit_ms,
                            brood_dmdx_callback callback,
                            void *arg);

/**
 * Takes one whole message from `node`. A request goes to `serve`, and a reply to the callbacks that
 * wait for it, with BROOD_ERR_MALFORMED if it is damaged. A late or repeated reply is dropped, and
 * is no error. It is for your transport to make sure who sent the message.
 */
brood_result brood_dmdx_process(struct brood_dmdx *dmdx,
                                uint32_t node,
                                const void *message,
                                size_t size);

/**
 * Answers a call of `serve`: with BROOD_OK and the data, or with BROOD_ERR_NAMESPACE, _RANK,
 * _NOT_FOUND, _TIMEOUT, _UNREACHABLE, _MALFORMED or _SHUTDOWN.
 */
brood_result brood_dmdx_reply(struct brood_dmdx *dmdx,
                              uint32_t node,
                              uint64_t seq,
                              brood_result status,
                              const void *data,
                              size_t size);

/**
 * Ends every get whose deadline has come with BROOD_ERR_TIMEOUT. Nothing times out but here.
 */
brood_result brood_dmdx_sweep(struct brood_dmdx *dmdx);

/**
 * When to sweep next, on the tracker's clock; UINT64_MAX if no get is pending.
 */
brood_result brood_dmdx_next_deadline(const struct brood_dmdx *dmdx, uint64_t *deadline_ms);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* BROOD_H */
