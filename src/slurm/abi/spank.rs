//! What Slurm offers a SPANK plugin, looked up at run time.

use super::{ffi, is_at_least};
use crate::os::c::{self, copy_texts, symbol};
use bytes::Bytes;
use std::ffi::{CStr, CString, c_char, c_int, c_uint};
use std::ptr::{self, NonNull};

/// A function of Slurm's as the given type, if the process has it.
macro_rules! function {
    ($name:expr, $type:ty) => {
        // SAFETY: each use gives the type with which every supported release declares the name.
        unsafe { super::library::function::<$type>($name) }.ok()
    };
}

/// Whether this Slurm has `spank_prepend_task_argv`.
pub const CAN_PREPEND: bool = is_at_least(23, 11);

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

    /// The megabytes that the step has on this node, or 0.
    pub fn memory(&self) -> u64 {
        let mut megabytes = 0_u64;
        if let Some(get) = function!(c"spank_get_item", GetItem) {
            // SAFETY: the item takes one pointer to 64 bits.
            unsafe { get(self.0, ffi::S_STEP_ALLOC_MEM, &raw mut megabytes) };
        }
        megabytes
    }

    fn argv_list(&self) -> Option<NonNull<*mut c_char>> {
        let get = function!(c"spank_get_item", GetItem)?;
        let (mut count, mut list): (c_int, *mut *mut c_char) = (0, ptr::null_mut());
        // SAFETY: the item takes a pointer to a count, and one to a list.
        unsafe { get(self.0, ffi::S_JOB_ARGV, &raw mut count, &raw mut list) };
        NonNull::new(list).filter(|_| count > 0)
    }

    /// The step's argv. Under `--multi-prog` that is the file's name, its text, and the arguments
    /// that all programs get.
    pub fn argv(&self) -> Option<Vec<Bytes>> {
        // SAFETY: Slurm ends the list with NULL.
        Some(unsafe { copy_texts(self.argv_list()?.as_ptr()) })
    }

    /// In a task, replaces the first word of that argv, which is all that SPANK allows before
    /// 23.11. Those releases exec this very list, except under `--multi-prog`.
    pub fn set_program(&self, program: &[u8]) -> Option<()> {
        type Copy = unsafe extern "C" fn(*const c_char) -> *mut c_char;
        let (copy, program) = (function!(c"slurm_xstrdup", Copy)?, CString::new(program).ok()?);
        // SAFETY: the list has a first word, which Slurm may free, and a task has one thread.
        unsafe { self.argv_list()?.write(copy(program.as_ptr())) };
        Some(())
    }

    /// In a task, puts words before its argv, if Slurm [`CAN_PREPEND`].
    pub fn prepend(&self, words: &[Bytes]) -> Option<()> {
        type Prepend = unsafe extern "C" fn(ffi::spank_t, c_int, *const *const c_char) -> c_int;
        let prepend = function!(c"spank_prepend_task_argv", Prepend)?;
        let words = words.iter().map(|word| CString::new(&word[..]).ok());
        let words: Vec<_> = words.collect::<Option<_>>()?;
        let list: Vec<_> = words.iter().map(|word| word.as_ptr()).collect();
        // SAFETY: it copies as many strings as it is told.
        (unsafe { prepend(self.0, list.len().try_into().ok()?, list.as_ptr()) } == 0).then_some(())
    }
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

/// What slurm.conf says of a task's last moments before its exec.
#[derive(Default)]
pub struct TaskSettings {
    pub prolog: String,
    /// `PropagateResourceLimits`, and `PropagateResourceLimitsExcept`.
    pub limits: String,
    pub limits_except: String,
    pub vsize_percent: u16,
}

pub fn task_settings() -> TaskSettings {
    // SAFETY: the fields are NULL or strings.
    let read = |conf: &ffi::slurm_conf_t| unsafe {
        TaskSettings {
            prolog: c::string(conf.task_prolog),
            limits: c::string(conf.propagate_rlimits),
            limits_except: c::string(conf.propagate_rlimits_except),
            vsize_percent: conf.vsize_factor,
        }
    };
    super::conf().map(read).unwrap_or_default()
}
