//! What command lines come to in a job of three nodes. tests/e2e/test_launchers.py has the real
//! launchers judge many more.

use super::row::{Effect, Row};
use super::*;
use crate::engine::placement::{Demand, Slots};
use crate::model::mpi::Dialect::{self, *};
use crate::model::{Allocation, Host, OnFailure};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

/// A directory that is removed with this.
struct Scratch(PathBuf);

impl Scratch {
    fn new(name: &str) -> Self {
        let directory = std::env::temp_dir().join(format!("brood-{name}-{}", std::process::id()));
        std::fs::create_dir(&directory).unwrap();
        Self(directory)
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) -> String {
        let file = self.0.join(name);
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(&file, text).unwrap();
        file.display().to_string()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        std::fs::remove_dir_all(&self.0).unwrap();
    }
}

/// The line may start with variables, as in a shell.
fn options(dialect: Dialect, line: &str) -> Result<run::RunSpec, String> {
    let mut words: Vec<Bytes> = shlex::split(line).unwrap().into_iter().map(Bytes::from).collect();
    let is_variable = |word: &&Bytes| word.first().is_some_and(u8::is_ascii_uppercase);
    let mut environment: Vec<_> =
        words.drain(..words.iter().take_while(is_variable).count()).collect();
    environment
        .extend([format!("BROOD_MPIEXEC={}", dialect.name()).into(), "SLURM_JOB_ID=1".into()]);
    match read("mpiexec", words, environment)? {
        Request::Run(line) => Ok(line.options),
        _ => panic!("{line} is no run"),
    }
}

/// The digit of each rank's host, among n1 to n3 with four slots each.
fn hosts(dialect: Dialect, line: &str) -> Result<String, String> {
    let options = options(dialect, line)?;
    let host = |number| Host { name: format!("n{number}"), slots: 4, cpus: 4, ..Host::default() };
    let slots = Slots::new(Allocation { hosts: (1..=3).map(host).collect(), most_per_host: 99 });
    let (_, mut demands): (_, Vec<Demand>) = run::first_world::request(&options)?;
    run::first_world::complete(&options, &mut demands, (&slots, Some(0)), Some(12))?;
    let placed = slots.place(&demands, 0, options.oversubscribe.unwrap_or(true))?;
    Ok(placed.hosts.iter().map(|host| (host + 1).to_string()).collect())
}

#[test]
fn the_same_words_mean_what_each_launcher_makes_of_them() {
    for (line, wanted) in [
        ("a", ["111122223333"; 4]),
        ("-n 14 a", ["11112222333311", "11112222333311", "11111222223333", "11111222223333"]),
        ("-n 2 -host n1,n2 a", ["12", "11", "12", "12"]),
        ("-host n3,n2:2 a", ["322", "33332222", "223", "322"]),
        ("-host n1,n2,n1 a", ["121", "111122221111", "112", "112"]),
        ("-host n1,n2 -n 5 a", ["12121", "11112", "11122", "11122"]),
        ("-host n1 -host n2 -n 2 a", ["12", "22", "12", "12"]),
        ("-host n2,n3 -n 1 a : -n 1 b", ["23", "22", "21", "21"]),
        ("-host n2 -n 1 a : -host n3 -n 2 b", ["233"; 4]),
        ("-ppn 2 -n 1 a : -n 4 b", ["11223"; 4]),
        ("-ppn 2 -n 8 a", ["11223311"; 4]),
        ("-nolocal -n 5 a", ["22223"; 4]),
        ("--map-by node -n 2 a : -n 3 b", ["12312", "12312", "12123", "12123"]),
        ("-host n1:1,n2:3 -n 4 --map-by node a", ["1222", "1212", "1222", "1222"]),
    ] {
        assert_eq!(Dialect::ALL.map(|dialect| hosts(dialect, line).unwrap()), wanted, "{line}");
    }
}

#[test]
fn a_file_from_any_editor_means_the_same() {
    let scratch = Scratch::new("editors");
    for (dialect, option, text, wanted) in [
        (Hydra, "-f", "n2:2 binding=user:0,1\n# n1\n\nn3", "223"),
        (Intel, "-machinefile", "n2:2\nn3 # one", "223"),
        (OpenMpi4, "-hostfile", "me@n2 slots = 2\n// n1\nn3\tmax-slots=1", "223"),
        (OpenMpi5, "-hostfile", "n3\nn2\nn3\n^n1", "332222"),
        (
            Hydra,
            "-configfile",
            "-genv A 1\n-n 2 \\\n -host n2 a # b\n\n-host n3 -n 1 b :\n-n 1 c",
            "2232",
        ),
    ] {
        let saved = [
            text.into(),
            format!("\u{feff}{}\r\n", text.replace('\n', " \r\n")),
            text.replace('\n', "\r"),
        ];
        for text in saved {
            let program = if option == "-configfile" { "" } else { "a" };
            let line = format!("{option} {} {program}", scratch.write("file", &text));
            assert_eq!(hosts(dialect, &line).as_deref(), Ok(wanted), "{text:?}");
        }
    }
    let wide: Vec<u8> = "\u{feff}n1\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(
        hosts(Hydra, &format!("-f {} a", scratch.write("file", wide)))
            .unwrap_err()
            .contains("UTF-8")
    );
}

#[test]
fn options_override_parameters_which_override_variables_which_override_files() {
    let scratch = Scratch::new("order");
    scratch.write(".openmpi/mca-params.conf", "# Mine\nrmaps_base_n_pernode = 2 # for now\n");
    let home = format!("HOME={}", scratch.0.display());
    let variable = "OMPI_MCA_rmaps_base_mapping_policy=node";
    let parameter = "--mca rmaps_base_mapping_policy ppr:3:node";
    for (words, wanted) in [
        (String::new(), "1122"),
        (variable.into(), "1231"),
        (format!("{variable} {parameter}"), "1112"),
        (format!("{variable} --byslot {parameter}"), "1111"),
    ] {
        assert_eq!(hosts(OpenMpi4, &format!("{home} {words} -n 4 a")).unwrap(), wanted, "{words}");
    }
    let undone = "OMPI_MCA_rmaps_base_no_schedule_local=1 OMPI_MCA_orte_fork_agent=gdb \
                  --mca rmaps_base_no_schedule_local 0 --mca orte_fork_agent '' -n 1 a";
    assert_eq!(hosts(OpenMpi4, undone).unwrap(), "1");
    assert_eq!(hosts(Hydra, &format!("{home} {variable} -n 4 a")).unwrap(), "1111");

    scratch.write(".mpiexec.hydra.conf", "-hosts n3\n-ppn 2\n");
    assert_eq!(hosts(Hydra, &format!("{home} a")).unwrap(), "33");
    assert_eq!(
        hosts(Hydra, &format!("{home} HYDRA_HOST_FILE=gone -hosts n2 -ppn 1 a")).unwrap(),
        "2"
    );
    assert_eq!(hosts(Intel, "I_MPI_PERHOST=2 -genv I_MPI_PERHOST 1 a").unwrap(), "123");
}

#[test]
fn a_variable_is_for_the_programs_that_its_launcher_gives_it() {
    let count = |dialect| {
        let options = options(dialect, "-x A=1 a : -x A=1 b : c").unwrap();
        let has =
            |own: &Vec<Bytes>| variable(own, "A").or(variable(&options.variables, "A")).is_some();
        options.commands.iter().filter(|command| has(&command.environment)).count()
    };
    assert_eq!(Dialect::ALL.map(count), [3, 3, 2, 3]);
    let tolerant = options(OpenMpi5, "--with-ft ulfm a").unwrap();
    assert_eq!(tolerant.on_failure, Some(OnFailure::Continue));
    assert_eq!(tolerant.variables, ["OMPI_MCA_mpi_ft_enable=1"]);
}

#[test]
fn what_cannot_be_honoured_is_named() {
    for (dialect, line, named) in [
        (Hydra, "--frobnicate a", "--frobnicate"),
        (Hydra, "-arch vax a", "-arch"),
        (Hydra, "HYDRA_MEMBIND=bind:0 a", "HYDRA_MEMBIND"),
        (Hydra, "HYDRA_DEBUG=perhaps a", "HYDRA_DEBUG: give 1 or 0"),
        (Hydra, "MPIEXEC_TIMEOUT=soon a", "MPIEXEC_TIMEOUT"),
        (Hydra, "-host 'n1 color=red' a", "color"),
        (Hydra, "-host n1:0 a", "n1:0"),
        (Hydra, "-host , a", "no host"),
        (Hydra, "-host n4 a", "n4"),
        (Hydra, "-host n1:2000000000,n2:2000000000,n3:2000000000 a", "impossible"),
        (Hydra, "-host n1 -nolocal a", "no host"),
        (Hydra, "-rankmap (vector,(0,4,1)) a", "-rankmap"),
        (Hydra, "-rankmap (vector,(0,0,1)) a", "-rankmap"),
        (Hydra, "-genv = a", "-genv"),
        (Intel, "-n 0 a", "-n"),
        (Intel, "-env I_MPI_PIN_DOMAIN core a : b", "I_MPI_PIN_DOMAIN"),
        (Intel, "-envexcl A a : b", "env -u"),
        (OpenMpi4, "--bind-to moon a", "moon"),
        (OpenMpi4, "--bind-to core a : --bind-to none b", "--bind-to"),
        (OpenMpi4, "--mca orte_fork_agent gdb a", "orte_fork_agent"),
        (OpenMpi4, "--oversubscribe=no a", "--oversubscribe"),
        (OpenMpi4, "--nooversubscribe -H n1:2 -n 3 a", "2 slots"),
        (OpenMpi4, "-H 'n1 max_slots=2' -n 3 a", "max_slots"),
        (OpenMpi5, "--output xml a", "xml"),
        (OpenMpi5, "--map-by seq a", "--hostfile"),
        (OpenMpi5, "-n", "-n"),
        (OpenMpi5, "-n 2 a :", "program"),
        (OpenMpi5, "", "program"),
    ] {
        let why = hosts(dialect, line).unwrap_err();
        assert!(why.contains(named), "{line}: {why}");
    }
}

/// Whether a row does what its kind says, with one of some values.
fn check(row: &Row, name: &str, try_with: impl Fn(&str) -> [Result<run::RunSpec, String>; 2]) {
    let values = [
        "2",
        "1",
        "0",
        "core",
        "n2",
        "up",
        "2:node",
        "tag",
        "map",
        "seq",
        "recoverable",
        "A=1",
        "A[:]",
        "9",
    ];
    let outcomes = values.map(try_with);
    let is_true = match row.effect {
        Effect::Reading => true,
        Effect::Refused => {
            outcomes.iter().any(|[it, _]| it.as_ref().is_err_and(|why| why.contains(name)))
        }
        Effect::Accepted => outcomes.iter().all(|[it, plain]| it.is_ok() && it == plain),
        _ if row.values.starts_with("FILE") => outcomes.iter().any(|[it, plain]| it != plain),
        _ => outcomes.iter().any(|[it, plain]| it.is_ok() && it != plain),
    };
    assert!(is_true, "{name}: {:?}", outcomes.map(|[it, _]| it.err()));
}

#[test]
fn no_option_variable_or_parameter_is_silently_ignored() {
    /// These act on this process, outside a job, with another, or only to refuse a value.
    const ELSEWHERE: [&str; 9] = [
        "I_MPI_PMI_LIBRARY",
        "unset-env",
        "report-pid",
        "default-hostfile",
        "orte_default_hostfile",
        "mca_base_env_list_delimiter",
        "prtemca",
        "I_MPI_JOB_TIMEOUT_SIGNAL",
        "rmaps",
    ];
    let tables = [super::options::OPTIONS, variables::VARIABLES, parameters::PARAMETERS];
    for (kind, rows) in tables.into_iter().enumerate() {
        for row in rows.iter().filter(|row| !ELSEWHERE.contains(&row.name())) {
            let dialect = Dialect::ALL.into_iter().find(|&dialect| row.is_of(dialect)).unwrap();
            for name in row.names.split(' ').map(|name| name.trim_end_matches('*')) {
                let words = |value: &str| match kind {
                    0 => format!(
                        "-{name} {}",
                        format!("{value} ").repeat(row.values.split_whitespace().count())
                    ),
                    1 => format!("{name}={value}"),
                    _ => format!("OMPI_MCA_{name}={value}"),
                };
                // Threads count only where something counts CPUs.
                let rest = if name.contains("hwthread") { "--cpus-per-proc 2 a" } else { "a" };
                if !matches!(row.effect, Effect::Reading) {
                    let line =
                        |value: &str| format!("{} {rest}", words(value)).replace("A=1 A=1", "A=1");
                    check(row, name, |value| {
                        [options(dialect, &line(value)), options(dialect, rest)]
                    });
                }
            }
        }
    }
}

#[test]
fn the_hidden_launcher_is_known_by_its_files_and_other_broods_are_passed_over() {
    let scratch = Scratch::new("hidden");
    let files = "mine/brood wheel/libexec/brood/mpiexec site/mpiexec intel/mpiexec intel/hydra_bstrap_proxy \
                 intel/hydra_pmi_proxy five/mpiexec five/prterun usr/orterun usr/ompi_info usr/mpiexec.hydra \
                 usr/hydra_pmi_proxy mine/prterun wheel/libexec/brood/prterun a/other b/other";
    files.split(' ').for_each(|file| _ = scratch.write(file, ""));
    for (link, target) in
        [("mine", "brood"), ("a", "../usr/orterun"), ("b", "../usr/mpiexec.hydra")]
    {
        symlink(target, scratch.0.join(link).join("mpiexec")).unwrap();
    }
    let found = |last: &str, choice: &str| {
        let places =
            ["mine", "gone", "wheel/libexec/brood", "site", last].map(|it| scratch.0.join(it));
        let search = std::env::join_paths(places.iter().map(Path::new)).unwrap();
        detect::original("mpiexec", choice.as_bytes(), &search).map(|original| original.dialect)
    };
    let wanted = [Hydra, Intel, OpenMpi4, OpenMpi5, Hydra];
    assert_eq!(["b", "intel", "a", "five", "gone"].map(|last| found(last, "").unwrap()), wanted);
    assert_eq!(found("five", "Intel"), Ok(Intel));
    assert!(found("five", "lam").unwrap_err().contains("BROOD_MPIEXEC=lam"));
}

#[test]
fn the_version_has_the_words_of_one_launcher_only() {
    for dialect in Dialect::ALL {
        let text = detect::version("mpirun", dialect).to_lowercase();
        let marks = ["hydra", "intel(r) mpi", "(open mpi) 4", "(open mpi) 5"];
        assert_eq!(
            marks.map(|mark| text.contains(mark)),
            Dialect::ALL.map(|other| other == dialect)
        );
        assert!(text.contains("(brood)"));
    }
}
