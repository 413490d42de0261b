-- Catches runaway spawns, and tells each spawned process where it came from.
--
-- A spawn may start at most MOST_PROCESSES. One that names no host goes to the hosts in the
-- parent's SITE_SPAWN_HOSTS, if that is set, which places the children of a program whose source
-- the user cannot change:
--
--   SITE_SPAWN_HOSTS=n2 srun --mpi=brood -n1 ./manager

local MOST_PROCESSES = 256

function brood_spawn(request)
  local total = 0
  for _, command in ipairs(request.commands) do
    total = total + command.processes
    local info = command.info
    if not (info.host or info.hosts or info.hostfile) then
      info.hosts = request.environment.SITE_SPAWN_HOSTS
    end
    command.environment.SITE_SPAWNED_BY = request.step .. ":" .. request.rank
  end
  if total > MOST_PROCESSES then
    local reason = "this site allows %d processes in one spawn, not %d: start the rest with srun"
    return slurm.ESLURM_ACCESS_DENIED, reason:format(MOST_PROCESSES, total)
  end
  return slurm.SUCCESS
end

local function nothing()
  return slurm.SUCCESS
end

slurm_runtime_setup = nothing
slurm_runtime_task_init = nothing
slurm_runtime_run = nothing
slurm_runtime_cleanup = nothing
