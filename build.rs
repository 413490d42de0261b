//! For the plugin, binds the public headers of one Slurm release and compiles the C shim.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "plugin")]
    if let Err(message) = slurm::bind() {
        eprintln!("brood: {message}");
        std::process::exit(1);
    }

    // The build needs no libpmix. If there is one, a node server also looks where it is.
    let pmix = pkg_config::Config::new().cargo_metadata(false).probe("pmix");
    let libdir = pmix.ok().and_then(|pmix| pmix.link_paths.into_iter().next());
    let libdir = libdir.unwrap_or_else(|| "/usr/local/lib".into());
    println!("cargo::rustc-env=BROOD_PMIX_LIBDIR={}", libdir.display());

    // Daemons unload plugins, which must not unmap code that a thread or an exit handler uses.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // libpmix must call the executable's own, and a debugger must find MPIR's even if it is stripped;
    // see src/main.rs. Zig, which links the wheel, lacks the option for single symbols.
    if std::env::var("RUSTC_LINKER").is_ok_and(|linker| linker.contains("zig")) {
        println!("cargo::rustc-link-arg-bins=-rdynamic");
    } else {
        for name in ["accept", "qsort", "send", "MPIR_*"] {
            println!("cargo::rustc-link-arg-bins=-Wl,--export-dynamic-symbol={name}");
        }
    }
}

#[cfg(feature = "plugin")]
mod slurm {
    use std::env;
    use std::path::{Path, PathBuf};

    /// The releases whose plugin interface the shim describes: year, month and libslurm's version.
    const RELEASES: [(u32, u32, u32); 8] = [
        (22, 5, 38),
        (23, 2, 39),
        (23, 11, 40),
        (24, 5, 41),
        (24, 11, 42),
        (25, 5, 43),
        (25, 11, 44),
        (26, 5, 45),
    ];

    pub fn bind() -> Result<(), String> {
        println!("cargo::rerun-if-env-changed=SLURM_PREFIX");
        println!("cargo::rerun-if-changed=src/slurm/abi/shim.c");
        println!("cargo::rerun-if-changed=src/slurm/abi/shim.h");
        let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("run this through cargo")?);
        let prefix = env::var_os("SLURM_PREFIX").filter(|prefix| !prefix.is_empty());
        let prefix = PathBuf::from(prefix.unwrap_or_else(|| "/usr".into()));
        let include = prefix.join("include");

        let (year, month, micro, api) = slurm_release(&include)?;
        println!("cargo::rustc-env=BROOD_SLURM_RELEASE={year}.{month:02}");
        println!("cargo::rustc-env=BROOD_SLURM_VERSION={year}.{month:02}.{micro}");
        println!("cargo::rustc-env=BROOD_SLURM_API={api}");
        println!("cargo::rustc-env=BROOD_SLURM_PREFIX={}", prefix.display());

        cc::Build::new()
            .file("src/slurm/abi/shim.c")
            .include(&include)
            .warnings_into_errors(true)
            .compile("shim");
        generate(
            bindgen::builder()
                .header("src/slurm/abi/shim.h")
                .clang_arg(format!("-I{}", include.display()))
                .allowlist_function("shim_.*")
                .allowlist_type("spank_.*|slurm_conf_t|job_states|slurm_err_t")
                .allowlist_var("SLURM_.*|ESLURM_.*|JOB_STATE_BASE|JOB_REQUEUE|NO_VAL"),
            &out.join("slurm.rs"),
        )?;

        Ok(())
    }

    fn slurm_release(include: &Path) -> Result<(u32, u32, u32, u32), String> {
        let path = include.join("slurm/slurm_version.h");
        println!("cargo::rerun-if-changed={}", path.display());
        let text = std::fs::read_to_string(&path).map_err(|error| {
            format!(
                "cannot read {}: {error}. Install libslurm-dev (slurm-devel), \
             or set SLURM_PREFIX to where Slurm is installed",
                path.display()
            )
        })?;
        let number = text
            .lines()
            .find_map(|line| line.strip_prefix("#define SLURM_VERSION_NUMBER 0x"))
            .and_then(|digits| u32::from_str_radix(digits.trim(), 16).ok())
            .ok_or_else(|| format!("{} does not define SLURM_VERSION_NUMBER", path.display()))?;
        let (year, month, micro) = (number >> 16, number >> 8 & 0xff, number & 0xff);
        let Some(&(.., api)) = RELEASES.iter().find(|known| (known.0, known.1) == (year, month))
        else {
            let known = RELEASES.map(|(year, month, _)| format!("{year}.{month:02}"));
            return Err(format!(
                "Slurm {year}.{month:02} ({}) is unknown to this version of brood, which supports {}. \
             Use a newer brood, or set SLURM_PREFIX to a supported Slurm",
                path.display(),
                known.join(", ")
            ));
        };
        Ok((year, month, micro, api))
    }

    fn generate(builder: bindgen::Builder, file: &Path) -> Result<(), String> {
        builder
            .layout_tests(false)
            .generate_comments(false)
            .generate_cstr(true)
            .derive_default(true)
            .prepend_enum_name(false)
            .default_macro_constant_type(bindgen::MacroTypeVariation::Signed)
            .generate()
            .map_err(|error| format!("cannot bind the headers: {error}"))?
            .write_to_file(file)
            .map_err(|error| format!("cannot write {}: {error}", file.display()))
    }
}
