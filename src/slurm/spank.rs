//! What Slurm offers a SPANK plugin, looked up at run time.

use super::{ffi, is_at_least};
use crate::os::c::{self, copy_texts, symbol};
use bytes::Bytes;
use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::ptr::{self, NonNull};

/// A function of Slurm's as the given type, if the process has it.
macro_rules! function {
    ($name:expr, $type:ty) => {
        // SAFETY: each use gives the type with which every supported release declares the name.
        unsafe { super::library::function::<$type>($name) }.ok()
    };
}

#[derive(Clone, Copy, PartialEq)]
pub enum Context {
    Srun,
    /// salloc or sbatch.
    Allocator,
    Stepd,
    /// slurmd, or a job's prolog or epilog.
    Other,
}

pub fn context() -> Context {
    // SAFETY: it takes nothing, and works outside a hook too.
    match function!(c"spank_context", unsafe extern "C" fn() -> c_uint).map(|f| unsafe { f() }) {
        Some(ffi::S_CTX_LOCAL) => Context::Srun,
        Some(ffi::S_CTX_ALLOCATOR) => Context::Allocator,
        Some(ffi::S_CTX_REMOTE) => Context::Stepd,
        _ => Context::Other,
    }
}

/// The items of `spank_get_item` that are one 32-bit number.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Item {
    Uid = ffi::S_JOB_UID,
    Job = ffi::S_JOB_ID,
    Step = ffi::S_JOB_STEPID,
    ArrayJob = ffi::S_JOB_ARRAY_ID,
    ArrayTask = ffi::S_JOB_ARRAY_TASK_ID,
    Nodes = ffi::S_JOB_NNODES,
    LocalTask = ffi::S_TASK_ID,
    GlobalTask = ffi::S_TASK_GLOBAL_ID,
    Pid = ffi::S_TASK_PID,
    ExitStatus = ffi::S_TASK_EXIT_STATUS,
}

/// The handle that Slurm passes to a hook. Only Slurm makes one, and it lasts for that hook.
#[repr(transparent)]
pub struct Spank(ffi::spank_t);

type GetItem = unsafe extern "C" fn(ffi::spank_t, c_uint, ...) -> c_int;

impl Spank {
    /// The item, if it is set and Slurm tells it in this hook.
    pub fn number(&self, item: Item) -> Option<u32> {
        let (get, mut value) = (function!(c"spank_get_item", GetItem)?, 0_u32);
        // SAFETY: every `Item` takes one pointer to 32 bits.
        let status = unsafe { get(self.0, item as c_uint, &raw mut value) };
        (status == 0 && i64::from(value) != ffi::NO_VAL).then_some(value)
    }

    /// In slurmstepd, the step's or the task's environment, as `NAME=value`.
    pub fn environment(&self) -> Vec<Bytes> {
        let Some(get) = function!(c"spank_get_item", GetItem) else { return Vec::new() };
        let mut list: *const *mut c_char = ptr::null();
        // SAFETY: the item takes a pointer to a list, which Slurm ends with NULL or leaves NULL.
        unsafe {
            get(self.0, ffi::S_JOB_ENV, &raw mut list);
            copy_texts(list)
        }
    }

    /// Sets or removes one of the task's variables.
    pub fn set_variable(&self, name: &[u8], value: Option<&[u8]>) -> Option<()> {
        type Set = unsafe extern "C" fn(ffi::spank_t, *const c_char, *const c_char, c_int) -> c_int;
        type Unset = unsafe extern "C" fn(ffi::spank_t, *const c_char) -> c_int;
        let (set, unset) = (function!(c"spank_setenv", Set)?, function!(c"spank_unsetenv", Unset)?);
        let (name, value) = (CString::new(name).ok()?, value.map(CString::new).transpose().ok()?);
        // SAFETY: both take strings that they copy.
        let status = unsafe {
            match &value {
                Some(value) => set(self.0, name.as_ptr(), value.as_ptr(), 1),
                None => unset(self.0, name.as_ptr()),
            }
        };
        (status == 0).then_some(())
    }

    /// In a task, the argv that Slurm is about to exec.
    pub fn task_argv(&self) -> Option<Vec<Bytes>> {
        // SAFETY: `task` has checked the record, whose argv ends with NULL.
        Some(unsafe { copy_texts(self.task()?.as_ref().argv.cast()) })
    }

    /// In a task, replaces that argv. Under `--container` Slurm frees the words, but not the list.
    pub fn set_task_argv(&self, argv: &[Bytes]) -> Option<()> {
        type Copy = unsafe extern "C" fn(*const c_char) -> *const c_char;
        let copy = function!(c"slurm_xstrdup", Copy)?;
        // SAFETY: it copies a string into memory from Slurm's allocator.
        let copy = |word: &Bytes| Some(unsafe { copy(CString::new(&word[..]).ok()?.as_ptr()) });
        let list: Vec<_> =
            argv.iter().map(copy).chain([Some(ptr::null())]).collect::<Option<_>>()?;
        // SAFETY: `task` has checked the record, and no other thread in a task's process uses it.
        let task = unsafe { self.task()?.as_mut() };
        (task.argc, task.argv) = (argv.len() as u32, list.leak().as_ptr());
        Some(())
    }

    /// Slurm's record of the task. SPANK tells only the step's argv, which is not the task's under
    /// `--multi-prog` or another plugin's wrapper, and before 23.11 has no way to change it.
    fn task(&self) -> Option<NonNull<TaskRecord>> {
        let ids = (self.number(Item::LocalTask)?, self.number(Item::GlobalTask)?);
        // SAFETY: Slurm has just accepted the handle as a task's. The layouts are those of the
        // release that this library was built for, and Slurm loads it into no other.
        unsafe {
            let task = NonNull::new((*self.0.cast::<Handle>()).task)?;
            let TaskRecord { local_id, global_id, argc, argv, .. } = *task.as_ptr();
            let sound = (local_id, global_id) == ids && argc > 0 && !argv.is_null();
            sound.then_some(task)
        }
    }
}

/// The start of what a `spank_t` points to. This and the next are not in the public headers.
#[repr(C)]
struct Handle {
    _magic: c_int,
    _plugin: *const c_void,
    _hook: c_int,
    _step: *const c_void,
    task: *mut TaskRecord,
}

#[repr(C)]
struct TaskRecord {
    _lock: libc::pthread_mutex_t,
    _state: c_int,
    /// A pointer, with the padding before it.
    _cpus: [[u32; size_of::<usize>() / 2 - 1]; is_at_least(23, 2) as usize],
    local_id: u32,
    global_id: u32,
    _pid: libc::pid_t,
    _file_names: [*const c_char; 3],
    _descriptors: [c_int; 6],
    _streams: [*const c_void; 3],
    _flags: [u8; 4],
    _status: c_int,
    _usage: [libc::rusage; is_at_least(25, 5) as usize],
    argc: u32,
    argv: *const *const c_char,
}

/// Slurm's result codes by name: all of them where Slurm has a table, which 22.05 has not.
pub fn codes() -> Vec<(&'static str, i64)> {
    #[repr(C)]
    struct Entry {
        code: c_int,
        name: *const c_char,
        _message: *const c_char,
    }
    macro_rules! named {
        ($($name:ident)*) => { vec![$((stringify!($name), i64::from(ffi::$name))),*] };
    }
    let mut codes = named![
        ESLURM_ACCESS_DENIED ESLURM_ACCOUNTING_POLICY ESLURM_BAD_TASK_COUNT ESLURM_DISABLED
        ESLURM_INVALID_ACCOUNT ESLURM_INVALID_FEATURE ESLURM_INVALID_GRES ESLURM_INVALID_JOB_ID
        ESLURM_INVALID_LICENSES ESLURM_INVALID_NODE_COUNT ESLURM_INVALID_NODE_NAME
        ESLURM_INVALID_PARTITION_NAME ESLURM_INVALID_QOS ESLURM_INVALID_TIME_LIMIT
        ESLURM_JOB_MISSING_SIZE_SPECIFICATION ESLURM_MISSING_TIME_LIMIT ESLURM_NODES_BUSY
        ESLURM_NOT_SUPPORTED ESLURM_USER_ID_MISSING
    ];
    if let Some((table, size)) = symbol(c"slurm_errtab").zip(symbol(c"slurm_errtab_size")) {
        // SAFETY: slurm_errno.h declares these two, and the names are string literals.
        unsafe {
            for entry in c::array(table.cast::<Entry>().as_ptr(), size.cast::<c_uint>().read()) {
                let name = CStr::from_ptr(entry.name).to_str();
                codes.extend(name.map(|name| (name, i64::from(entry.code))));
            }
        }
    }
    codes
}
