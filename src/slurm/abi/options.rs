//! The options of the `srun` that this library is loaded into.
//!
//! No public call gives them, but `srun` exports its option set for cli_filter plugins, which read
//! it by name. That takes in its command line and its variables alike.

use super::conf::conf;
use super::library::{function, take};
use crate::model::gres;
use crate::os::{c::symbol, guard};
use std::ffi::{CString, OsStr, OsString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStringExt;
use std::ptr::{NonNull, null_mut};
use std::time::Duration;

/// Each option that is set, by its long name.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct ClientOptions(Vec<(String, OsString)>);

/// Whether this process is `srun`, and not another user of Slurm's launch API.
pub fn in_srun() -> bool {
    symbol(c"sropt").is_some()
}

/// The option set of each component of a heterogeneous step; none for a plain step.
fn component_sets() -> Vec<*mut c_void> {
    type Visit = unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int;
    type ForEach = unsafe extern "C" fn(*mut c_void, Visit, *mut c_void) -> c_int;
    unsafe extern "C" fn note(set: *mut c_void, sets: *mut c_void) -> c_int {
        // SAFETY: `sets` is the vector below.
        guard((), || unsafe { (*sets.cast::<Vec<*mut c_void>>()).push(set) });
        0
    }
    let mut sets = Vec::new();
    // SAFETY: in srun `opt_list` is a list, or NULL for a plain step; this is the function's type.
    unsafe {
        let list = symbol(c"opt_list").filter(|_| in_srun());
        if let Some(list) = list.and_then(|list| list.cast::<Option<NonNull<c_void>>>().read())
            && let Ok(for_each) = function::<ForEach>(c"slurm_list_for_each")
        {
            for_each(list.as_ptr(), note, (&raw mut sets).cast());
        }
    }
    sets
}

/// The options of SPANK plugins that are set, as the variables from which `srun` reads them.
pub fn spank_variables() -> Vec<(OsString, OsString)> {
    type Text = *mut *mut c_char;
    type Next = unsafe extern "C" fn(Text, Text, Text, *mut *mut c_void) -> bool;
    let mut variables = Vec::new();
    // SAFETY: this is the function's type, it frees its cursor at the end, and the strings are ours.
    unsafe {
        let Ok(next) = function::<Next>(c"spank_option_get_next_set") else { return variables };
        let (mut plugin, mut name, mut value) = (null_mut(), null_mut(), null_mut());
        let mut cursor = null_mut();
        while next(&raw mut plugin, &raw mut name, &raw mut value, &raw mut cursor) {
            if let [Some(plugin), Some(name), Some(value)] = [plugin, name, value].map(|t| take(t))
            {
                let name = [plugin.as_bytes(), b"_", name.as_bytes()].concat().into_iter();
                let name = name.map(|byte| if byte.is_ascii_alphanumeric() { byte } else { b'_' });
                let name =
                    b"SLURM_SPANK__SLURM_SPANK_OPTION_".iter().copied().chain(name).collect();
                variables.push((OsString::from_vec(name), OsString::from_vec(value.into_bytes())));
            }
        }
    }
    variables
}

/// How many components the step has.
pub fn components() -> usize {
    component_sets().len().max(1)
}

impl ClientOptions {
    pub fn read() -> Self {
        type Next = unsafe extern "C" fn(
            *mut c_void,
            *mut *mut c_char,
            *mut *mut c_char,
            *mut usize,
        ) -> bool;
        let mut options = Self::default();
        let Some(set) = symbol(c"opt").filter(|_| in_srun()) else { return options };
        // SAFETY: this is the function's type, `opt` is what it takes, and the strings are ours.
        unsafe {
            let Ok(next) = function::<Next>(c"slurm_option_get_next_set") else { return options };
            let (mut name, mut value, mut cursor) = (null_mut(), null_mut(), 0);
            while next(set.as_ptr(), &raw mut name, &raw mut value, &raw mut cursor) {
                if let (Some(name), Some(value)) = (take(name), take(value)) {
                    let value = OsString::from_vec(value.into_bytes());
                    options.0.push((name.to_string_lossy().into_owned(), value));
                }
            }
        }
        options
    }

    /// These options of each component of a heterogeneous step. Which were set is known only of the
    /// last, so a value counts unless it is one that stands for none.
    pub fn read_components(names: &[&str]) -> Vec<Self> {
        type Get = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_char;
        let get = |set, name: &str| {
            let key = CString::new(name).ok()?;
            // SAFETY: this is the function's type, the set is what it takes, and the string is ours.
            let value =
                unsafe { take(function::<Get>(c"slurm_option_get").ok()?(set, key.as_ptr())) };
            let value = value.filter(|value| !matches!(value.to_bytes(), b"" | b"0" | b"-2"))?;
            Some((name.to_owned(), OsString::from_vec(value.into_bytes())))
        };
        let read = |set| Self(names.iter().filter_map(|name| get(set, name)).collect());
        component_sets().into_iter().map(read).collect()
    }

    pub fn get(&self, name: &str) -> Option<&OsStr> {
        let (_, value) = self.0.iter().find(|(key, value)| key == name && value != "unset")?;
        Some(value)
    }

    fn number(&self, name: &str) -> Option<u32> {
        self.get(name)?.to_str()?.parse().ok()
    }

    /// What follows `resource` in a list such as `--tres-per-task=cpu=2,gres/gpu:1`.
    pub fn of_resource(&self, option: &str, resource: &str) -> Option<&str> {
        self.get(option)?.to_str()?.split([',', '+']).find_map(|item| {
            gres::without_prefix(item).strip_prefix(resource)?.strip_prefix([':', '='])
        })
    }

    /// What `--tres-bind` says of a resource.
    pub fn of_binding(&self, resource: &str) -> Option<&str> {
        let items = self.get("tres-bind")?.to_str()?.split('+');
        items
            .map(gres::without_prefix)
            .find_map(|item| item.strip_prefix(resource)?.strip_prefix(':'))
    }

    pub fn cpus_per_task(&self) -> u32 {
        let listed = || self.of_resource("tres-per-task", "cpu")?.parse().ok();
        self.number("cpus-per-task").or_else(listed).unwrap_or(1).max(1)
    }

    /// `--wait`, or the site's `WaitTime`; absent for no limit.
    pub fn wait(&self) -> Option<Duration> {
        let seconds = self.number("wait").or(conf().map(|conf| conf.wait_time.into()))?;
        (seconds > 0).then(|| Duration::from_secs(seconds.into()))
    }
}
