//! The options whose values take some reading, other than those for hosts and streams.

use super::line::Line;
use super::words::{Given, count, switch};
use crate::model::mpi::Dialect;
use crate::model::{OnFailure, join_pair, shown};

fn unknown(word: &str, known: &str) -> String {
    format!("in place of `{}`, give {known}", shown(word.as_bytes()))
}

pub fn set_universe(line: &mut Line, given: &Given) -> Result<(), String> {
    let is_default = given.value() == "SYSTEM" || given.value() == "INFINITE";
    line.options.universe_size = if is_default { None } else { Some(given.count()?) };
    Ok(())
}

/// hydra's word for no limit is -1.
pub fn set_timeout(line: &mut Line, text: &str) -> Result<(), String> {
    line.options.timeout =
        if ["0", "-1"].contains(&text.trim()) { None } else { Some(count(text)?) };
    Ok(())
}

pub fn check_signal(_: &mut Line, given: &Given) -> Result<(), String> {
    let remedy = "ranks are ended by SIGKILL: unset it, and warn them with sbatch --signal";
    if given.value() == "9" { Ok(()) } else { Err(remedy.into()) }
}

pub fn set_gpus(line: &mut Line, given: &Given) -> Result<(), String> {
    match &given.value()[..] {
        b"AUTO" => Ok(()),
        b"0" => line.set_variable("CUDA_VISIBLE_DEVICES", b""),
        _ => given.count().map(|count| line.options.gpus_per_task = Some(count)),
    }
}

pub fn set_binding(line: &mut Line, given: &Given) -> Result<(), String> {
    if !given.value().contains(&b'=') {
        return line.bind_to(&given.text());
    }
    line.pinning = Some(given.text());
    Ok(())
}

pub fn set_cpu_bind(line: &mut Line, given: &Given) -> Result<(), String> {
    match given.text().strip_prefix("list:") {
        Some(lists) => line.bind_to(&format!("user:{}", lists.replace(',', "+").replace(':', ","))),
        None => given.count().map(|cpus| line.pinning = Some(format!("domain={cpus}"))),
    }
}

pub fn set_display(line: &mut Line, given: &Given) -> Result<(), String> {
    const KNOWN: [&str; 3] = ["allocation", "bindings", "map-devel"];
    for word in given.text().to_ascii_lowercase().split(',') {
        // Open MPI takes any start of a word.
        if !KNOWN.iter().any(|known| known.starts_with(word)) {
            return Err(unknown(word, "map, bind or allocation"));
        }
    }
    line.reports = true;
    Ok(())
}

pub fn set_fault_tolerance(line: &mut Line, given: &Given) -> Result<(), String> {
    let kind = given.text().to_ascii_lowercase();
    let is_on = ["ulfm", "mpi"].contains(&kind.as_str())
        || switch(&kind).map_err(|_| unknown(&kind, "ulfm or no"))?;
    if is_on {
        line.options.on_failure = Some(OnFailure::Continue);
    }
    line.set_variable("OMPI_MCA_mpi_ft_enable", if is_on { b"1" } else { b"0" })
}

pub fn set_runtime_options(line: &mut Line, given: &Given) -> Result<(), String> {
    for word in given.text().to_ascii_lowercase().split(',') {
        let (name, value) = word.split_once('=').unwrap_or((word, "1"));
        let goes_on = |is_so: bool| is_so.then_some(OnFailure::Continue);
        match name {
            "error-nonzero-status" => line.options.on_failure = goes_on(!switch(value)?),
            "recoverable" | "notifyerrors" => line.options.on_failure = goes_on(switch(value)?),
            "donotlaunch" => line.options.dry_run = switch(value)?,
            "show-progress" | "output-proctable" => line.reports = switch(value)?,
            "timeout" => {
                // It may be hours:minutes:seconds.
                let add =
                    |sum: u32, part: &str| sum.checked_mul(60)?.checked_add(part.parse().ok()?);
                let seconds = value.split(':').try_fold(0, add);
                set_timeout(line, &seconds.map_or(value.into(), |seconds| seconds.to_string()))?;
            }
            "get-stack-traces"
            | "report-state-on-timeout"
            | "aggregate-help"
            | "fwd-environment" => {}
            _ => return Err(unknown(word, given.row.text)),
        }
    }
    Ok(())
}

/// `-x`.
pub fn export(line: &mut Line, given: &Given) -> Result<(), String> {
    let own = given.program.unwrap_or(0);
    let programs = match line.dialect {
        Dialect::OpenMpi5 => own..line.options.commands.len(),
        Dialect::Hydra | Dialect::Intel if own == 0 => 0..0,
        _ => own..own + 1,
    };
    if programs.is_empty() {
        line.export(None, given.value());
    }
    programs.for_each(|program| line.export(Some(program), given.value()));
    Ok(())
}

pub fn unset(line: &mut Line, given: &Given) -> Result<(), String> {
    let is_global = given.name.ends_with("genvexcl");
    if !is_global && line.options.commands.len() > 1 {
        return Err("among several programs, start this one with `env -u NAME`".into());
    }
    for name in given.text().split(',') {
        // A name that ends in `*` is the start of several.
        let start = name.strip_suffix('*').map_or(format!("{name}="), str::to_owned);
        let entries = line.environment.iter().filter(|entry| entry.starts_with(start.as_bytes()));
        line.unset.extend(entries.filter_map(crate::model::split_pair).map(|(name, _)| name));
    }
    Ok(())
}

/// Keeps one of this process's variables from the ranks.
pub fn withhold(line: &mut Line, given: &Given) -> Result<(), String> {
    line.unset.push(given.name.clone().into());
    Ok(())
}

/// `--prepend-env` and `--append-env`, whose first value ends in the separator, as in `PATH[:]`.
pub fn extend(line: &mut Line, given: &Given, is_first: bool) -> Result<(), String> {
    let text = given.text();
    let parts = text.strip_suffix(']').and_then(|text| text.split_once('['));
    let (name, separator) =
        parts.ok_or_else(|| unknown(&text, "a name and a separator, as in PATH[:]"))?;
    let old = line.ranks_variable(name, given.program.unwrap_or(0));
    let mut parts = Vec::from_iter(old.filter(|old| !old.is_empty()));
    parts.insert(if is_first { 0 } else { parts.len() }, given.values[1].clone());
    let entry = join_pair(name.as_bytes(), &parts.join(separator.as_bytes()));
    line.variables(given.program).push(entry);
    Ok(())
}
