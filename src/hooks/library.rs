//! What every script finds in its state: the `slurm` table, and Lua's libraries as we adjust them.

use super::call::{Ending, Outbox};
use super::{Script, source};
use mlua::chunk::ChunkMode;
use mlua::{BString, Error, Function, Lua, MultiValue, Result, Table, Value};
use serde::{Deserialize, Serialize};
use std::cell::Cell;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

/// Log messages in one call, and the bytes in one, so that a loop cannot fill a disk.
const MOST_MESSAGES: usize = 1000;
const MESSAGE_BYTES: usize = 4096;

/// Where `require` looks after the script's own directory.
const MODULE_DIRECTORIES: [&str; 2] = ["/usr/local/share/lua/5.4", "/usr/share/lua/5.4"];

/// The values in the `slurm` table that depend on the cluster and its release.
#[derive(Clone, Default)]
pub struct Site {
    pub cluster: Option<String>,
    pub codes: Vec<(&'static str, i64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Level {
    /// For the job's user rather than for a log.
    User,
    Error,
    Info,
    Verbose,
    Debug,
    Debug2,
    Debug3,
    Debug4,
}

const LOG_FUNCTIONS: [(&str, Level); 8] = [
    ("log_user", Level::User),
    ("log_error", Level::Error),
    ("log_info", Level::Info),
    ("log_verbose", Level::Verbose),
    ("log_debug", Level::Debug),
    ("log_debug2", Level::Debug2),
    ("log_debug3", Level::Debug3),
    ("log_debug4", Level::Debug4),
];

pub fn install(lua: &Lua, script: &Script, outbox: &Arc<Outbox>) -> Result<()> {
    let slurm = lua.create_table_from(script.site.codes.iter().copied())?;
    for (name, code) in [("SUCCESS", 0), ("ERROR", -1), ("FAILURE", -1)] {
        slurm.set(name, code)?;
    }
    slurm.set("CLUSTER_NAME", script.site.cluster.as_deref())?;
    install_logging(lua, &slurm, outbox.clone())?;
    lua.globals().set("slurm", slurm)?;
    install_require(lua, script)?;

    // The real one would run the exit handlers of the Slurm process that this one came from.
    let outbox = outbox.clone();
    let exit = lua.create_function(move |_, status: Value| -> Result<()> {
        let failed = i32::from(status == Value::Boolean(false));
        outbox.quit(Ending::Exited(status.as_i32().unwrap_or(failed)))
    })?;
    lua.globals().get::<Table>("os")?.set("exit", exit)
}

fn install_logging(lua: &Lua, slurm: &Table, outbox: Arc<Outbox>) -> Result<()> {
    let count = Cell::new(0);
    let log = Rc::new(move |level: Level, text: &[u8]| {
        count.set(count.get() + 1);
        if count.get() <= MOST_MESSAGES {
            let text = String::from_utf8_lossy(&text[..text.len().min(MESSAGE_BYTES)]);
            outbox.note((level, text.into_owned()));
        } else if count.get() == MOST_MESSAGES + 1 {
            let text = format!("the messages after a call's first {MOST_MESSAGES} are dropped");
            outbox.note((Level::Error, text));
        }
        Ok(())
    });

    let format: Function = lua.globals().get::<Table>("string")?.get("format")?;
    for (name, level) in LOG_FUNCTIONS {
        let (log, format) = (log.clone(), format.clone());
        let function =
            move |_: &Lua, arguments: MultiValue| log(level, &format.call::<BString>(arguments)?);
        slurm.set(name, lua.create_function(function)?)?;
    }
    for (name, level) in [("error", Level::Error), ("user_msg", Level::User)] {
        let log = log.clone();
        slurm.set(name, lua.create_function(move |_, text: BString| log(level, &text))?)?;
    }
    let numbered = move |_: &Lua, (verbosity, text): (i64, BString)| {
        log(LOG_FUNCTIONS[2 + verbosity.clamp(0, 5) as usize].1, &text)
    };
    slurm.set("log", lua.create_function(numbered)?)
}

/// Lua's own search takes LUA_PATH and the working directory, which are the user's. Ours takes
/// neither, and holds a module to the same rules as the script.
fn install_require(lua: &Lua, script: &Script) -> Result<()> {
    let package: Table = lua.globals().get("package")?;
    let beside = std::path::absolute(&script.path)?.parent().map(|dir| dir.display().to_string());
    let directories = beside.as_deref().into_iter().chain(MODULE_DIRECTORIES);
    let patterns: Vec<_> = directories.map(|d| format!("{d}/?.lua;{d}/?/init.lua")).collect();
    package.set("path", patterns.join(";"))?;

    // A C module would bind to whichever other Lua the process has loaded, or to none.
    package.set("cpath", "")?;
    let no_library = |_: &Lua, ()| Ok((Value::Nil, "brood cannot load C modules", "absent"));
    package.set("loadlib", lua.create_function(no_library)?)?;

    let (search, trust): (Function, _) = (package.get("searchpath")?, script.trust);
    let table = package.clone();
    let searcher = lua.create_function(move |lua, name: BString| {
        let (found, tried): (Option<BString>, Option<String>) =
            search.call((name, table.get::<Value>("path")?))?;
        let Some(found) = found else {
            let tried = tried.unwrap_or_default();
            return lua.pack_multi(format!("{tried}\n\t(brood cannot load C modules)"));
        };
        let path = crate::os::path(&found);
        let text = source::read(path, trust).map_err(Error::runtime)?;
        let text = text.ok_or_else(|| Error::runtime(format!("{found} has vanished")))?;
        lua.pack_multi((compile(lua, path, &text)?, found))
    })?;
    let preloaded: Function = package.get::<Table>("searchers")?.get(1)?;
    package.set("searchers", [preloaded, searcher])
}

pub fn compile(lua: &Lua, path: &Path, text: &[u8]) -> Result<Function> {
    let name = format!("@{}", path.display());
    lua.load(text).set_name(name).set_mode(ChunkMode::Text).into_function()
}
