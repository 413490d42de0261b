//! A Lua state with all of Lua's standard libraries.
#![allow(unsafe_code)]

/// Unlike `Lua::new`, includes `debug`, which scripts written for Slurm may use.
pub fn new() -> mlua::Lua {
    // SAFETY: `debug` lets a script break the interpreter's invariants. The script is the site's
    // own code, which `os.execute` and `io` already trust with all that the process can do.
    unsafe { mlua::Lua::unsafe_new() }
}
