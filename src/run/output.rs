//! What the caller's terminal and directory add to the user's rules for output.

use crate::model::output::{Files, OutputRules};
use crate::os::{self, terminal};

pub fn rules(asked: &OutputRules) -> Result<OutputRules, String> {
    let mut rules = asked.clone();
    if rules.stdout.is_none() {
        rules.terminal = terminal::size(std::io::stdout()).or(rules.terminal);
    }
    for files in [&mut rules.stdout, &mut rules.stderr] {
        if let Some(Files::OnNode { name, .. }) = files {
            let here = std::env::current_dir().map_err(|error| {
                format!("cannot find the directory for the output: {}", os::describe(&error))
            })?;
            *name = name.clone().within(here.as_os_str().as_encoded_bytes());
        }
    }
    Ok(rules)
}
