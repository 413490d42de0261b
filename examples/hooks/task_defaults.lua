-- Gives every task a thread count that fits its CPUs, and on request output that is not held back.
--
--   srun -c4 ./solver                          OMP_NUM_THREADS is 4, unless the user has set it
--   SITE_LINE_BUFFERED=1 srun ./solver         each line shows at once, and survives a crash

local THREAD_COUNTS = { "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS" }

-- What is set in a batch script or a shell would pass to its steps as the user's own choice.
local function starts_other_steps(step)
  return not step:match("%.%d+$")
end

function slurm_runtime_task_init(step)
  if starts_other_steps(step) then
    return slurm.SUCCESS
  end
  local threads = brood.getenv("OMP_NUM_THREADS") or brood.getenv("SLURM_CPUS_PER_TASK") or "1"
  for _, name in ipairs(THREAD_COUNTS) do
    brood.setenv(name, brood.getenv(name) or threads:match("%d+"))
  end
  return slurm.SUCCESS
end

function slurm_runtime_run(step, task)
  if brood.getenv("SITE_LINE_BUFFERED") == "1" and not starts_other_steps(step) then
    slurm.log_debug("task %d of step %s: %s is line-buffered", task, step, brood.argv()[1])
    brood.wrap { "stdbuf", "-oL" }
  end
  return slurm.SUCCESS
end

function slurm_runtime_setup()
  return slurm.SUCCESS
end

function slurm_runtime_cleanup()
  return slurm.SUCCESS
end
