//! Turns a spawn's info keys into what placement needs, reading host files on this host, and adds
//! its wrapper.

use crate::engine::placement::Demand;
use crate::model::{
    Command, Expand, HostSlots, SpawnRequest, join_pair, parse_hosts, shown, variable,
};
use crate::os;
use bytes::Bytes;
use std::collections::HashMap;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::slice;

/// Checks a request, and says what each of its commands asks for.
pub fn demands(request: &SpawnRequest, expand: Expand) -> Result<Vec<Demand>, String> {
    request.check()?;
    let mut files = HashMap::new();
    let demand = |command| {
        let hosts = hosts(command, (&request.directory, &mut files), expand)?;
        Demand::new(command, hosts, request.shape)
    };
    request.commands.iter().map(demand).collect()
}

/// Apptainer lists a container's mounts in these, and would mount them again with a warning.
const MOUNTS: [&str; 2] = ["APPTAINER_BIND", "SINGULARITY_BIND"];

/// Gives a request the words of `SpawnWrapper`. Its environment is that of the parent's container,
/// so the wrapper is found on this process's `PATH`, and gets this process's [`MOUNTS`].
pub fn wrap(request: &mut SpawnRequest, words: &[String]) {
    let mut words: Vec<Bytes> = words.iter().cloned().map(Bytes::from).collect();
    if !words.is_empty() {
        let is_mount = |entry: &Bytes| {
            MOUNTS.iter().any(|name| variable(slice::from_ref(entry), name).is_some())
        };
        request.environment.retain(|entry| !is_mount(entry));
        let own = |name: &str| Some(join_pair(name.as_bytes(), std::env::var_os(name)?.as_bytes()));
        request.environment.extend(MOUNTS.into_iter().filter_map(own));
    }
    if let Some(program) = words.first_mut().filter(|program| !program.contains(&b'/')) {
        let search = std::env::var_os("PATH").unwrap_or_default();
        let mut files = std::env::split_paths(&search).map(|place| place.join(os::path(program)));
        if let Some(file) = files.find(|file| file.is_absolute() && file.is_file()) {
            *program = file.into_os_string().into_vec().into();
        }
    }
    request.wrapper = words;
}

/// Of `host`, `hosts` and `hostfile`, the first that is given counts.
/// `files` has those that have been read, since a pipe can be read only once.
fn hosts(
    command: &Command,
    (directory, files): (&[u8], &mut HashMap<PathBuf, Vec<u8>>),
    expand: Expand,
) -> Result<Vec<HostSlots>, String> {
    if let Some((key, list)) =
        ["host", "hosts"].into_iter().find_map(|key| Some((key, command.info(key)?)))
    {
        return parse_hosts(list, expand)
            .map_err(|why| format!("the `{key}` key is not valid: {why}"));
    }
    let Some(name) = command.info("hostfile") else { return Ok(Vec::new()) };
    let path = os::path(directory).join(os::path(name));
    if !files.contains_key(&path) {
        let text = os::read_users_file(&path).map_err(|error| {
            let (name, host, why) = (shown(name), os::hostname(), os::describe(&error));
            format!("cannot read hostfile {name} on {host}: {why}")
        })?;
        files.insert(path.clone(), text);
    }
    parse_hosts(&files[&path], expand)
        .map_err(|why| format!("hostfile {} is not valid: {why}", shown(name)))
}
