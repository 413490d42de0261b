#include "shim.h"
#include <errno.h>
#include <slurm/slurmdb.h>
#include <strings.h>

#define SINCE(year, month) (SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(year, month, 0))
#define AS(function) ((__typeof__(&function))call)

/* The MPI plugin interface is not in Slurm's public headers. These mirror the leading fields. */
struct step_info {
	uint32_t leader_job, first_rank;
	slurm_step_id_t id;
	slurm_step_layout_t *layout;
};

struct task_info {
	void *launcher_address;
	uint32_t rank;
	int local_rank;
	uint32_t local_size, node_count, node, size;
};

struct shim_step shim_read_step(const void *info)
{
	const struct step_info *step = info;
	bool has_leader = step->leader_job && step->leader_job != NO_VAL;
	return (struct shim_step){
		.job = has_leader ? step->leader_job : step->id.job_id,
		.step = step->id.step_id,
		.heterogeneous = step->first_rank != NO_VAL,
		.first_rank = step->first_rank != NO_VAL ? step->first_rank : 0,
		.layout = step->layout,
	};
}

struct shim_task shim_read_task(const void *info)
{
	const struct task_info *task = info;
	return (struct shim_task){
		.rank = task->rank,
		.size = task->size,
		.local_rank = task->local_rank,
		.local_size = task->local_size,
		.node = task->node,
	};
}

#define STEP_ID(job, step) ((slurm_step_id_t){ .job_id = (job), .step_id = (step), .step_het_comp = NO_VAL })

int shim_kill_step(void *call, uint32_t job, uint32_t step, uint16_t signal)
{
#if SINCE(25, 11)
	return AS(slurm_kill_job_step)(&STEP_ID(job, step), signal, 0);
#elif SINCE(23, 11)
	return AS(slurm_kill_job_step)(job, step, signal, 0);
#else
	return AS(slurm_kill_job_step)(job, step, signal);
#endif
}

int shim_get_steps(void *call, uint32_t job, job_step_info_response_msg_t **out)
{
#if SINCE(25, 11)
	return AS(slurm_get_job_steps)(&STEP_ID(job, NO_VAL), out, SHOW_ALL);
#else
	return AS(slurm_get_job_steps)(0, job, NO_VAL, out, SHOW_ALL);
#endif
}

slurm_step_layout_t *shim_get_layout(void *call, uint32_t job, uint32_t step)
{
	return AS(slurm_job_step_layout_get)(&STEP_ID(job, step));
}

int shim_allocation(void *call, uint32_t job, resource_allocation_response_msg_t **out)
{
#if SINCE(26, 5)
	return AS(slurm_allocation_lookup)(STEP_ID(job, NO_VAL), out);
#else
	return AS(slurm_allocation_lookup)(job, out);
#endif
}

int shim_load_job(void *call, uint32_t job, uint64_t sluid, bool detail, job_info_msg_t **out)
{
	uint16_t flags = SHOW_ALL | (detail ? SHOW_DETAIL : 0);
#if SINCE(26, 5)
	slurm_step_id_t id = STEP_ID(job, NO_VAL);
	id.sluid = sluid;
	return AS(slurm_load_job)(out, id, flags);
#else
	if (sluid) {
		errno = ENOTSUP;
		return SLURM_ERROR;
	}
	return AS(slurm_load_job)(out, job, flags);
#endif
}

uint32_t shim_job_id(const slurm_job_info_t *job)
{
#if SINCE(26, 5)
	return job->step_id.job_id;
#else
	return job->job_id;
#endif
}

int shim_load_conf(void *call, slurm_conf_t **out)
{
	return AS(slurm_load_ctl_conf)(0, out);
}

/* An item of the public lists in slurm_conf_t. */
struct setting {
	const char *name, *value;
};

static int confines_devices(void *item, void *unused)
{
	const struct setting *setting = item;
	(void)unused;
	return setting->value && !strcasecmp(setting->name, "ConstrainDevices") && !strcasecmp(setting->value, "yes");
}

bool shim_confines_devices(void *call, const slurm_conf_t *conf)
{
	void *(*find)(void *list, int (*matches)(void *, void *), void *key) = call;
	return conf->cgroup_conf && find(conf->cgroup_conf, confines_devices, NULL);
}

const char *shim_cluster_name(void *record)
{
	const slurmdb_cluster_rec_t *cluster = *(slurmdb_cluster_rec_t **)record;
	return cluster ? cluster->name : NULL;
}
