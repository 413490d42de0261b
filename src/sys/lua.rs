//! A Lua state with all of Lua's standard libraries.

/// Unlike `Lua::new`, includes `debug`, which scripts written for Slurm may use.
pub fn state() -> mlua::Lua {
    // SAFETY: `debug` lets a script break the interpreter's invariants. The script is the site's
    // own code, which `os.execute` and `io` already trust with all that the process can do.
    unsafe { mlua::Lua::unsafe_new() }
}
