//! Turns a spawn's info keys into what placement needs, reading host files on this host.

use crate::engine::placement::Demand;
use crate::model::{Command, Expand, HostSlots, SpawnRequest, parse_hosts, shown};
use crate::os;
use bytes::Bytes;
use std::os::unix::ffi::OsStringExt;

/// Checks a request, and says what each of its commands asks for.
pub fn demands(request: &SpawnRequest, expand: Expand) -> Result<Vec<Demand>, String> {
    request.check()?;
    let demand = |command| Demand::new(command, hosts(command, &request.directory, expand)?);
    request.commands.iter().map(demand).collect()
}

/// The words of `SpawnWrapper`, with its program as this process's `PATH` has it. Children get
/// their parent's, which is that of its container.
pub fn wrapper(words: &[String]) -> Vec<Bytes> {
    let mut words: Vec<Bytes> = words.iter().cloned().map(Bytes::from).collect();
    if let Some(program) = words.first_mut().filter(|program| !program.contains(&b'/')) {
        let search = std::env::var_os("PATH").unwrap_or_default();
        let mut files = std::env::split_paths(&search).map(|place| place.join(os::path(program)));
        if let Some(file) = files.find(|file| file.is_absolute() && file.is_file()) {
            *program = file.into_os_string().into_vec().into();
        }
    }
    words
}

/// Of `host`, `hosts` and `hostfile`, the first that is given counts.
fn hosts(command: &Command, directory: &[u8], expand: Expand) -> Result<Vec<HostSlots>, String> {
    if let Some((key, list)) =
        ["host", "hosts"].into_iter().find_map(|key| Some((key, command.info(key)?)))
    {
        return parse_hosts(list, expand)
            .map_err(|why| format!("the `{key}` key is not valid: {why}"));
    }
    let Some(name) = command.info("hostfile") else { return Ok(Vec::new()) };
    let path = os::path(directory).join(os::path(name));
    let text = os::read_text_file(&path).map_err(|error| {
        format!(
            "cannot read hostfile {} on {}: {}",
            shown(name),
            os::hostname(),
            os::describe(&error)
        )
    })?;
    parse_hosts(&text, expand)
        .map_err(|why| format!("hostfile {} is not valid: {why}", shown(name)))
}
