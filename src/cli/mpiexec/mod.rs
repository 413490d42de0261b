//! `brood run` by the names `mpiexec` and `mpirun`, with the options of the MPI standard and the
//! common ones of MPICH's and Open MPI's launchers.

mod options;

use super::run::exit_code;
use crate::os::{self, fd};
use crate::run::{self, singleton};
use options::Reader;
use std::ffi::OsString;
use std::process::ExitCode;

pub const NAMES: [&str; 2] = ["mpiexec", "mpirun"];

const HELP: &str = include_str!("help.txt");

/// The status for a command line that cannot be read, as for brood's other commands.
const USAGE: u8 = 2;

/// What a command line asks for.
#[derive(Debug, PartialEq)]
enum Request {
    Run(Box<run::Options>),
    Print(String),
    Adopt { port: u16 },
}

pub fn run(words: impl Iterator<Item = OsString>) -> ExitCode {
    match Reader::new(words.collect()).read() {
        Ok(Request::Run(options)) => exit_code(run::run(&options)),
        Ok(Request::Adopt { port }) => exit_code(singleton::detach(port).map(|()| 0)),
        Ok(Request::Print(text)) => {
            let _ = fd::write_all(std::io::stdout(), text.as_bytes());
            ExitCode::SUCCESS
        }
        Err(why) => {
            os::say(&why);
            USAGE.into()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::output::Label;

    fn read(line: &str) -> Result<run::Options, String> {
        match Reader::new(line.split(' ').map(OsString::from).collect()).read()? {
            Request::Run(options) => Ok(*options),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn both_launchers_words_for_one_thing_give_the_same() {
        for (mpich, open_mpi) in [
            ("-n 4 -ppn 2 a -n 9", "--np=4 -N 2 -- a -n 9"),
            ("-genv A 1 -genv B=2 a", "-x A=1 -x B=2 a"),
            ("-f h -wdir d -l a", "--hostfile h --wd d --tag-output --allow-run-as-root a"),
            ("-genv OMPI_MCA_btl tcp a", "--mca btl tcp a"),
        ] {
            assert_eq!(read(mpich).unwrap(), read(open_mpi).unwrap(), "{mpich}");
        }
        let options = read("-bind-to core:2 -l -rr a").unwrap();
        assert!(options.placement.binds());
        assert_eq!((options.output.label == Label::None, options.cyclic), (false, true));
    }

    #[test]
    fn some_options_are_for_their_own_program_and_others_for_all() {
        let options =
            read("-hosts n1,n2 -env A 1 -x B=2 -wdir d a : -n 2 -host n3 b x : c").unwrap();
        let [a, b, c] = &options.commands[..] else { panic!("{options:?}") };
        assert_eq!(
            (&a.environment, &options.variables),
            (&vec!["A=1".into()], &vec!["B=2".into()])
        );
        assert_eq!([a, b, c].map(|each| each.info("hosts").unwrap()), ["n1,n2", "n3", "n1,n2"]);
        assert_eq!((b.info("wdir"), b.processes, b.environment.len()), (None, 2, 0));
    }

    #[test]
    fn what_cannot_be_honoured_is_named() {
        for (line, named) in [
            ("--frobnicate a", "--frobnicate"),
            ("-arch vax a", "-arch"),
            ("-genvnone a", "-genvnone"),
            ("--bind-to moon a", "moon"),
            ("--map-by l9cache a", "l9cache"),
            ("--map-by node:NOLOCAL a", "NOLOCAL"),
            ("--mca plm_rsh_agent ssh a", "plm_rsh_agent"),
            ("--oversubscribe=no a", "--oversubscribe"),
            ("-n 0 a", "-n"),
            ("-n", "-n"),
            ("-n 2 a :", "program"),
        ] {
            assert!(read(line).unwrap_err().contains(named), "{line}");
        }
    }
}
