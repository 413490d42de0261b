//! What the names of files and symbols mean.

use crate::model::shown;
use std::path::Path;

/// Whose code a file holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// The executable.
    Program,
    Mpi,
    /// The C library, or a compiler's own.
    Runtime,
    /// The interpreter.
    Python,
    /// mpi4py's compiled part.
    Binding,
    Library,
}

const RUNTIMES: [&str; 15] = [
    "[vdso]",
    "ld",
    "libc",
    "libdl",
    "libgcc_s",
    "libgfortran",
    "libgomp",
    "libifcore",
    "libifcoremt",
    "libiomp5",
    "libm",
    "libomp",
    "libpthread",
    "librt",
    "libstdc++",
];

/// The libraries of MPICH, Open MPI and the vendors, for all languages, start with one of these.
const MPIS: [&str; 5] = ["libmpi_", "libmpich", "libmpifort", "libmpicxx", "libpmpi"];

pub fn role(path: &Path) -> Role {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let stem = name.split(['.', '-']).next().unwrap_or_default();
    let version =
        stem.trim_start_matches("lib").trim_start_matches("platform").strip_prefix("python");
    if stem == "libmpi" || MPIS.iter().any(|start| stem.starts_with(start)) {
        Role::Mpi
    } else if RUNTIMES.contains(&stem) {
        Role::Runtime
    } else if matches!(version, Some("" | "3")) || name.starts_with("platform-python") {
        Role::Python
    } else if path.parent().is_some_and(|directory| directory.ends_with("mpi4py")) {
        Role::Binding
    } else {
        Role::Library
    }
}

/// Of several names for one function, the one with the least of this is used. MPI's names for
/// profilers win, as no program gives those to functions of its own.
pub fn obscurity(name: &[u8]) -> impl Ord + use<'_> {
    let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
    (!name.starts_with(b"PMPI"), !name.starts_with(b"pmpi"), underscores, name.len(), name)
}

/// The C name of the MPI function that a symbol of any language's binding stands for. Outside the
/// MPI library, as when that is linked statically, only the names for profilers count.
pub fn mpi_call(symbol: &str, role: Role) -> Option<String> {
    let lower = symbol.split(['.', '@']).next()?.to_ascii_lowercase();
    let public = match lower.strip_prefix("ompi_") {
        Some(fortran) if role == Role::Mpi => format!("mpi_{}", fortran.strip_suffix("_f")?),
        _ => lower.strip_prefix('p').or((role == Role::Mpi).then_some(&lower))?.to_owned(),
    };
    let (prefix, name) = public.trim_end_matches('_').split_once('_')?;
    let name =
        ["_f08ts", "_f08", "_fts"].iter().find_map(|end| name.strip_suffix(end)).unwrap_or(name);
    // MPI 4's variants for large counts.
    let name = name.strip_suffix("_c").unwrap_or(name);
    let (first, rest) = name.split_at_checked(1).filter(|_| matches!(prefix, "mpi" | "mpix"))?;
    Some(format!("{}_{}{rest}", prefix.to_ascii_uppercase(), first.to_ascii_uppercase()))
}

/// A symbol as its source spells it.
pub fn demangle(symbol: &str) -> String {
    let symbol = symbol.split('@').next().unwrap_or_default();
    // A module's procedure, from GNU's Fortran compiler and from Intel's.
    let gnu = symbol.strip_prefix("__").and_then(|name| name.split_once("_MOD_"));
    let intel = || symbol.strip_suffix('_')?.split_once("_mp_");
    match gnu.or_else(intel) {
        Some((module, procedure)) => shown(format!("{module}::{procedure}").as_bytes()),
        None => shown(addr2line::demangle_auto(symbol.into(), None).as_bytes()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_binding_of_a_call_has_its_c_name_and_a_programs_own_function_is_none() {
        for symbol in [
            "PMPI_Comm_dup",
            "MPI_Comm_dup",
            "pmpi_comm_dup__",
            "PMPI_COMM_DUP",
            "mpi_comm_dup_f08_",
            "ompi_comm_dup_f",
            "PMPI_Comm_dup_c",
            "PMPI_Comm_dup.cold",
        ] {
            assert_eq!(mpi_call(symbol, Role::Mpi).as_deref(), Some("MPI_Comm_dup"), "{symbol}");
        }
        assert_eq!(mpi_call("pmpi_recv_", Role::Program).as_deref(), Some("MPI_Recv"));
        assert_eq!(mpi_call("mpi_setup_", Role::Program), None);
        for inner in ["MPIR_Barrier", "ompi_request_wait", "poll"] {
            assert_eq!(mpi_call(inner, Role::Mpi), None);
        }
    }

    #[test]
    fn symbols_are_spelt_as_in_their_language() {
        for (symbol, name) in [
            ("_ZN5ocean4stepEi", "ocean::step(int)"),
            ("_ZN5ocean4step17h0123456789abcdefE", "ocean::step"),
            ("__ocean_MOD_step", "ocean::step"),
            ("ocean_mp_step_", "ocean::step"),
            ("pthread_cond_wait@@GLIBC_2.3.2", "pthread_cond_wait"),
        ] {
            assert_eq!(demangle(symbol), name);
        }
    }
}
