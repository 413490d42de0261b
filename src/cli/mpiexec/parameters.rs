//! Open MPI's MCA parameters. Most are its library's, and only become variables of the ranks.

use super::line::Line;
use super::row::Effect::{Accepted, As, Refused, World};
use super::row::{Row, row};
use super::words::{Given, switch};
use crate::model::mpi::Dialect;
use crate::model::{OnFailure, join_pair, lines, shown, split_pair};
use crate::os;
use crate::run::read_text;
use bytes::Bytes;
use std::path::{Path, PathBuf};

/// Those of the launcher. Of the rows that have a name, the first counts.
#[rustfmt::skip]
pub const PARAMETERS: &[Row] = &[
    row("4", "rmaps_base_mapping_policy rmaps_base_schedule_policy", "WHAT", "", As("map-by")),
    row("5", "mapby map_by rmaps_default_mapping_policy", "WHAT", "", As("map-by")),
    row("4", "rmaps_base_ranking_policy", "WHAT", "", As("rank-by")),
    row("5", "rankby rank_by rmaps_default_ranking_policy", "WHAT", "", As("rank-by")),
    row("4", "hwloc_base_binding_policy", "WHAT", "", As("bind-to")),
    row("5", "bindto bind_to hwloc_default_binding_policy", "WHAT", "", As("bind-to")),
    row("45", "hwloc_base_bind_to_core", "", "", As("bind-to-core")),
    row("45", "hwloc_base_bind_to_socket", "", "", As("bind-to-socket")),
    row("45", "hwloc_base_use_hwthreads_as_cpus", "", "", As("use-hwthread-cpus")),
    row("4", "hwloc_base_cpu_list hwloc_base_cpu_set hwloc_base_slot_list", "LIST", "", As("cpu-set")),
    row("5", "hwloc_default_cpu_list", "LIST", "", As("cpu-set")),
    row("4", "hwloc_base_report_bindings rmaps_base_display_* ras_base_display_* orte_display_*", "", "", As("report-bindings")),
    row("5", "display", "LIST", "", As("display")),
    row("5", "rtos runtime_options", "LIST", "", As("runtime-options")),
    row("4", "rmaps_base_pernode rmaps_ppr_pernode", "", "", As("pernode")),
    row("4", "rmaps_base_n_pernode rmaps_ppr_n_pernode", "N", "", As("npernode")),
    row("4", "rmaps_base_n_persocket rmaps_ppr_n_persocket", "N", "", As("npersocket")),
    row("4", "rmaps_base_pattern rmaps_ppr_pattern", "N:PART", "", As("ppr")),
    row("4", "rmaps_base_bynode", "", "", As("bynode")),
    row("4", "rmaps_base_byslot", "", "", As("byslot")),
    row("4", "rmaps_base_bycore", "", "", As("bycore")),
    row("4", "rmaps_base_cpus_per_proc rmaps_base_cpus_per_rank", "N", "", As("cpus-per-proc")),
    row("4", "rmaps_base_no_schedule_local", "", "", As("nolocal")),
    row("4", "rmaps_base_no_oversubscribe", "", "", As("nooversubscribe")),
    row("45", "rmaps_base_oversubscribe", "0|1", "Whether ranks may outnumber the slots", World(oversubscribe)),
    row("4", "rmaps_rank_file_path orte_rankfile", "FILE", "", As("rankfile")),
    row("45", "rmaps", "NAME", "With seq, --map-by seq", World(choose_mapper)),
    row("45", "orte_default_hostfile prte_default_hostfile", "FILE", "", As("default-hostfile")),
    row("4", "orte_tag_output", "", "", As("tag-output")),
    row("4", "orte_timestamp_output", "", "", As("timestamp-output")),
    row("4", "iof_base_redirect_app_stderr_to_stdout", "", "", As("merge-stderr-to-stdout")),
    row("4", "orte_do_not_launch", "", "", As("do-not-launch")),
    row("45", "orte_enable_recovery state_base_recoverable", "", "", As("enable-recovery")),
    row("45", "orte_abort_on_non_zero_status state_base_error_non_zero_exit", "0|1", "With 0, the other ranks run on when one fails", World(abort_on_failure)),
    row("45", "mca_base_env_list", "LIST", "As -x for each of A=1;B", World(|l, v| { l.exported = v.value(); Ok(()) })),
    row("45", "mca_base_env_list_delimiter", "MARK", "What parts that list", World(|l, v| { l.delimiter = v.value().first().copied(); Ok(()) })),

    row("4", "rmaps_rank_file_physical", "", "number the cores as lstopo does", Refused),
    row("45", "orte_fork_agent odls_base_exec_agent", "VALUE", "put that command before the program", Refused),
    row("45", "orte_default_dash_host prte_default_dash_host orte_max_vm_size prte_max_vm_size orte_set_default_slots prte_set_default_slots", "VALUE", "use --host", Refused),
    row("4", "orte_xml_output", "", "use --tag-output", Refused),
    row("4", "orte_xml_file", "VALUE", "use --tag-output", Refused),
    row("4", "orte_allowed_exit_without_sync", "", "call MPI_Finalize, or give --enable-recovery", Refused),
    row("4", "orte_report_child_jobs_separately", "", "set BROOD_ON_FAILURE=world", Refused),
    row("4", "orte_max_restarts", "VALUE", "use --enable-recovery, and spawn a substitute", Refused),
    row("4", "hwloc_base_mem_alloc_policy", "VALUE", "start the program with numactl", Refused),
    row("4", "orte_xterm", "VALUE", "use `brood stacks`", Refused),
    row("45", "rmaps_base_inherit rmaps_default_inherit", "", "give a spawn the info key map_by", Refused),
    row("45", "plm* ras* routed* odls* errmgr* filem* grpcomm* iof* regx* rmaps_* rtc* state* prte_*", "VALUE", "How the launcher's daemons work, or of another version", Accepted),
];

fn oversubscribe(line: &mut Line, given: &Given) -> Result<(), String> {
    switch(&given.text()).map(|allowed| line.options.oversubscribe = Some(allowed))
}

fn abort_on_failure(line: &mut Line, given: &Given) -> Result<(), String> {
    let aborts = switch(&given.text())?;
    line.options.on_failure = (!aborts).then_some(OnFailure::Continue);
    Ok(())
}

/// The other mappers are chosen by the options that need them.
fn choose_mapper(line: &mut Line, given: &Given) -> Result<(), String> {
    if given.value() == "seq" { line.map_by("seq") } else { Ok(()) }
}

/// Notes a parameter in place of any earlier value, and says whether it is the launcher's. One of the
/// other version of Open MPI has no effect, as there.
fn note(line: &mut Line, key: &str, value: Bytes, name: &str) -> bool {
    let dialect = line.dialect;
    let counts = |row: &&Row| row.has(key) && (row.is_of(dialect) || !dialect.is_open_mpi());
    let Some(row) = PARAMETERS.iter().find(counts) else { return false };
    line.parameters.retain(|earlier| earlier.row.names != row.names);
    if !value.is_empty() {
        line.parameters.push(Given { row, name: name.into(), values: vec![value], program: None });
    }
    true
}

fn set(line: &mut Line, key: &str, value: Bytes, program: Option<usize>) {
    if !note(line, key, value.clone(), key) {
        line.variables(program).push(join_pair(format!("OMPI_MCA_{key}").as_bytes(), &value));
    }
}

pub fn take(line: &mut Line, given: &Given, program: Option<usize>) -> Result<(), String> {
    set(line, &given.text(), given.values[1].clone(), program);
    Ok(())
}

/// Any other is for daemons that do not run.
pub fn take_launchers(line: &mut Line, given: &Given) -> Result<(), String> {
    note(line, &given.text(), given.values[1].clone(), &given.text());
    Ok(())
}

pub fn take_pmix(line: &mut Line, given: &Given) -> Result<(), String> {
    line.set_variable(&format!("PMIX_MCA_{}", given.text()), &given.values[1])
}

/// A `key = value` of a file of parameters.
fn assignment(text: &str) -> Option<(&str, Bytes)> {
    let (key, value) =
        text.split_once('=').filter(|_| !text.trim_start().starts_with(['#', '-']))?;
    let value = value.split(" #").next().unwrap_or_default().trim().trim_matches('"');
    Some((key.trim(), value.to_owned().into()))
}

/// The files of `--tune`, which have assignments, `--mca` and `-x`.
pub fn take_files(line: &mut Line, given: &Given) -> Result<(), String> {
    for name in given.text().split([',', ':']) {
        for text in lines(&read_text(name)?).filter(|text| !text.trim_start().starts_with("//")) {
            if let Some((key, value)) = assignment(text) {
                set(line, key, value, None);
                continue;
            }
            let bad = || {
                let (text, name) = (shown(text.as_bytes()), shown(name.as_bytes()));
                format!("`{text}` in {name} is not KEY=VALUE, --mca KEY VALUE or -x NAME=VALUE")
            };
            let all = shlex::split(&text.replace(" = ", "=")).ok_or_else(bad)?;
            let mut rest = &all[..];
            while !rest.is_empty() {
                rest = match rest {
                    [x, entry, rest @ ..] if x == "-x" || x == "--x" => {
                        line.export(None, entry.clone().into());
                        rest
                    }
                    [mca, key, value, rest @ ..] if mca == "-mca" || mca == "--mca" => {
                        set(line, key, value.clone().into(), None);
                        rest
                    }
                    _ => return Err(bad()),
                };
            }
        }
    }
    Ok(())
}

/// Notes those of the site's files, then the user's, and then the variables. The library reads all of them
/// by itself. `launcher` is the executable that brood hides.
pub fn note_defaults(line: &mut Line, launcher: Option<&Path>) {
    let has_prrte = line.dialect == Dialect::OpenMpi5;
    let prefix = launcher.and_then(|file| file.parent()?.parent());
    let site = prefix
        .map(|at| if at == Path::new("/usr") { "/etc/openmpi".into() } else { at.join("etc") });
    let home = line.variable("HOME").map(|home| os::path(&home).to_owned());
    let files: [(&Option<PathBuf>, &str); 4] = [
        (&site, "openmpi-mca-params.conf"),
        (&site, "prte-mca-params.conf"),
        (&home, ".openmpi/mca-params.conf"),
        (&home, ".prte/mca-params.conf"),
    ];
    for (place, name) in files.into_iter().filter(|(_, name)| has_prrte || !name.contains("prte")) {
        let Some(file) = place.as_ref().map(|place| place.join(name)) else { continue };
        // Open MPI passes over a file that it cannot read.
        let Ok(text) = os::read_text_file(&file) else { continue };
        for (key, value) in lines(&String::from_utf8_lossy(&text)).filter_map(assignment) {
            note(line, key, value, &format!("{key} in {}", file.display()));
        }
    }
    for prefix in ["OMPI_MCA_"].into_iter().chain(has_prrte.then_some("PRTE_MCA_")) {
        let entries = line.environment.iter().filter(|entry| entry.starts_with(prefix.as_bytes()));
        for (name, value) in entries.filter_map(split_pair).collect::<Vec<_>>() {
            let name = shown(&name);
            note(line, &name[prefix.len()..], value, &name);
        }
    }
}
