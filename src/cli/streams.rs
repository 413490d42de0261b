//! The options of `brood run` for the ranks' standard streams.

use crate::model::output::{Buffering, Files, Label, OutputRules, Pattern, Readers, Terminal};
use clap::builder::{OsStringValueParser, TypedValueParser};

#[derive(clap::Args)]
pub struct StreamFlags {
    /// Start each line of output with its rank
    #[arg(short, long)]
    label: bool,

    /// Start each line with this instead: %r is the rank, %h its host, %s the stream, %d the date
    #[arg(long, value_name = "PATTERN", value_parser = pattern(Pattern::parse))]
    tag: Option<Pattern>,

    /// Give each rank a terminal, so that it holds no line back, and pass output on at once
    #[arg(short, long)]
    unbuffered: bool,

    /// Write output and errors to files, as in out.%r for one for each rank
    #[arg(short, long, value_name = "PATTERN", value_parser = pattern(Pattern::parse_name))]
    output: Option<Pattern>,

    /// Write errors to files of their own
    #[arg(short, long, value_name = "PATTERN", value_parser = pattern(Pattern::parse_name))]
    error: Option<Pattern>,

    /// The ranks that read the standard input: all, none, or as in 0,2-3
    #[arg(short, long, value_name = "RANKS", default_value = "0")]
    input: Readers,
}

fn pattern(parse: fn(&[u8]) -> Result<Pattern, String>) -> impl TypedValueParser<Value = Pattern> {
    OsStringValueParser::new().try_map(move |text| parse(text.as_encoded_bytes()))
}

impl StreamFlags {
    pub fn rules(self) -> OutputRules {
        let plain = if self.label { Label::Srun } else { Label::None };
        let error = self.error.or(self.output.clone());
        OutputRules {
            label: self.tag.map_or(plain, Label::Pattern),
            buffering: if self.unbuffered { Buffering::None } else { Buffering::Briefly },
            terminal: self.unbuffered.then(Terminal::default),
            stdout: self.output.map(Files::AtLauncher),
            stderr: error.map(Files::AtLauncher),
            input: self.input,
            ..OutputRules::default()
        }
    }
}
