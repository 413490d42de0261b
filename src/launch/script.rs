//! The shell script that starts a spawned program in a container, where brood's trampoline is not.
//!
//! It does what that does, with nothing but the builtins of a POSIX shell. Every text of the user's
//! is a quoted word in it.

use crate::model::{Program, limits, shown, split_pair};
use crate::os::path;
use crate::wire::local::SCRIPT_VARIABLE;
use std::os::unix::ffi::OsStrExt;

/// Runs `$@` as the first executable file among the candidates, or else says why not.
const SEARCH: &str = r#"
brood_try() {
  [ -e "$1" ] && brood_why="$brood_denied"
  [ -f "$1" ] && [ -x "$1" ] || return 0
  brood_say ''
  brood_file=$1; shift 2
  exec "$brood_file" "$@"
}
brood_search() {
  brood_rest=$1:; brood_base=$2; shift 2
  while [ -n "$brood_rest" ]; do
    brood_place=${brood_rest%%:*}; brood_rest=${brood_rest#*:}
    case $brood_place in /*) ;; *) brood_place=$brood_base/$brood_place ;; esac
    brood_try "$brood_place/$1" "$@"
  done
}
case $1 in
/*) brood_try "$1" "$@" ;;
*)
  [ -z "$brood_path" ] || brood_search "$brood_path" "$brood_home" "$@"
  case $1 in */*) ;; *) brood_search "$PATH" . "$@" ;; esac
  brood_try "./$1" "$@"
  brood_try "$brood_home/$1" "$@"
esac
brood_fail "$brood_why"
"#;

fn quoted(text: &[u8]) -> Vec<u8> {
    let parts: Vec<_> = text.split(|&byte| byte == b'\'').collect();
    [b"'", &parts.join(&br"'\''"[..])[..], b"'"].concat()
}

#[derive(Default)]
struct Script(Vec<u8>);

impl Script {
    /// Adds a line, with each `{}` replaced by the next of `words`, quoted.
    fn line(&mut self, form: &str, words: &[&[u8]]) {
        let mut words = words.iter();
        for part in form.split("{}") {
            self.0.extend(part.as_bytes());
            self.0.extend(words.next().map(|word| quoted(word)).unwrap_or_default());
        }
        self.0.push(b'\n');
    }

    fn command(&mut self, start: &str, words: &[&[u8]]) {
        self.line(&format!("{start}{}", " {}".repeat(words.len())), words);
    }

    /// A container's runtime may have closed the pipe, and standard error must then do.
    fn begin(program: &Program, report: i32) -> Self {
        let (mut script, pipe) = (Self::default(), format!("/proc/self/fd/{report}"));
        script.line(&format!("unset {SCRIPT_VARIABLE}"), &[]);
        script.line(
            &format!(r#"brood_say() {{ [ -p {pipe} ] && printf '%s\n' "$1" >{pipe}; }}"#),
            &[],
        );
        script.line(r#"brood_fail() { brood_say "$1" || printf '%s\n' "$1" >&2; exit 127; }"#, &[]);
        for (name, value) in program.environment.iter().filter_map(split_pair) {
            let is_word = name.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_');
            if is_word && !name.first().is_none_or(u8::is_ascii_digit) {
                script.line("export {}={}", &[&name, &value]);
            }
        }
        script
    }
}

/// `report` is the descriptor of the pipe on which it says whether the program runs.
pub fn write(program: &Program, report: i32, host: &str) -> Result<Vec<u8>, String> {
    let mut script = Script::begin(program, report);
    let base = if program.base.is_empty() { b"." } else { &program.base[..] };
    match &program.wdir {
        Some(wdir) => {
            let why = format!("cannot enter wdir {} on {host}", shown(wdir));
            let place = path(base).join(path(wdir));
            script.line(
                "cd -- {} 2>/dev/null || brood_fail {}",
                &[place.as_os_str().as_bytes(), why.as_bytes()],
            );
        }
        None => script.line("cd -- {} 2>/dev/null", &[base]),
    }
    let mut missing =
        format!("no such program on {host}: check its name, or set the `path` or `wdir` key");
    if program.contained && program.wrapper.is_empty() {
        missing += ". If a command such as `apptainer exec` made the parent's container, give \
                    that as BROOD_SPAWN_WRAPPER";
    }
    let denied = format!("cannot run it on {host}: Permission denied");
    script.line("brood_why={} brood_denied={}", &[missing.as_bytes(), denied.as_bytes()]);
    script
        .line("brood_home={} brood_path={}", &[base, program.path.as_deref().unwrap_or_default()]);
    script.command("set --", &program.argv.iter().map(|word| &word[..]).collect::<Vec<_>>());
    script.0.extend(SEARCH.as_bytes());

    if let Some(wrapper) = program.wrapper.first() {
        let inner = std::mem::replace(&mut script, Script::begin(program, report));
        let why = format!("SpawnWrapper's {} is not on {host}", shown(wrapper));
        script.line("cd -- {} 2>/dev/null", &[base]);
        script.line("command -v {} >/dev/null || brood_fail {}", &[wrapper, why.as_bytes()]);
        let words = program.wrapper.iter().map(|word| &word[..]);
        script
            .command("exec", &words.chain([&b"/bin/sh"[..], b"-c", &inner.0]).collect::<Vec<_>>());
    }
    if script.0.len() > limits::CONTAINED_COMMAND {
        let most = limits::CONTAINED_COMMAND >> 10;
        return Err(format!(
            "its arguments and variables are over the limit of {most} KiB for a program in a \
             container: pass them in a file"
        ));
    }
    Ok(script.0)
}
