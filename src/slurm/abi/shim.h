/* What differs between Slurm's releases, behind one signature each.
 *
 * Nothing here links to Slurm: the caller looks a function up and passes its address as `call`. */
#pragma once
#include <slurm/slurm.h>
#include <slurm/slurm_errno.h>
#include <slurm/spank.h>

/* The argument of mpi_p_client_prelaunch. */
struct shim_step {
	uint32_t job, step;
	bool heterogeneous;
	uint32_t first_rank; /* of this component */
	const slurm_step_layout_t *layout;
};

/* The argument of mpi_p_slurmstepd_task. */
struct shim_task {
	uint32_t rank, size, local_rank, local_size, node;
};

struct shim_step shim_read_step(const void *info);
struct shim_task shim_read_task(const void *info);

int shim_kill_step(void *call, uint32_t job, uint32_t step, uint16_t signal);
int shim_get_steps(void *call, uint32_t job, job_step_info_response_msg_t **out);
slurm_step_layout_t *shim_get_layout(void *call, uint32_t job, uint32_t step);
int shim_allocation(void *call, uint32_t job, resource_allocation_response_msg_t **out);

/* Loads by SLUID if `sluid` is not 0, which fails with ENOTSUP where Slurm cannot. */
int shim_load_job(void *call, uint32_t job, uint64_t sluid, bool detail, job_info_msg_t **out);
uint32_t shim_job_id(const slurm_job_info_t *job);

int shim_load_conf(void *call, slurm_conf_t **out);
/* Takes slurm_list_find_first. */
bool shim_confines_devices(void *call, const slurm_conf_t *conf);

/* Takes the address of working_cluster_rec. NULL unless the process talks to another cluster. */
const char *shim_cluster_name(void *record);
