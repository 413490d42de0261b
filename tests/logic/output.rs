//! How output is labelled, cut into lines, sent and put together again.

use super::seeded;
use bytes::Bytes;
use proptest::prelude::*;
use slurm_brood::engine::keeper::{Action, Event, Forked, Keeper, KeeperSetup, Pipe, PipeId};
use slurm_brood::model::output::{
    Buffering, Destination, ExitCodes, ExitList, Files, Label, OutputRules, Pattern, Source,
    Stream, Target, Writer,
};
use slurm_brood::model::{Exit, Layout, Proc, WorldId, limits};
use slurm_brood::wire::keeper::{FromKeeper, ToKeeper};
use std::time::Duration;

const WORLD: WorldId = WorldId { job: 7, number: 0, fork: 4 };
const STDOUT: Destination = Destination::Launcher(Target::Standard(Stream::Stdout));

fn pattern(text: &str) -> Pattern {
    Pattern::parse(text.as_bytes()).unwrap()
}

/// The label and the destinations of the errors of rank 3 of 10, on the second node.
fn errors(rules: OutputRules) -> (Bytes, Vec<Destination>) {
    let hosts: Vec<_> = (0..10).map(|rank| format!("n{}", rank % 2 + 1)).collect();
    let (proc, layout) = (Proc { world: WORLD, rank: 3 }, &Layout::of_hosts(&hosts));
    let source = Source { proc, stream: Stream::Stderr, layout, node: 1 };
    let variable = |name: &str| (name == "SLURMD_NODENAME").then(|| "n2".into());
    (rules.label(source).text(), rules.destinations(source, &variable))
}

#[test]
fn a_file_pattern_of_srun_s_is_read_as_slurm_does() {
    let sink = |text: &'static str| {
        let stderr = Some(Files::Srun(text.into()));
        errors(OutputRules { stderr, ..OutputRules::default() }).1.remove(0)
    };
    let here = |name: &'static str| Destination::Launcher(Target::File(name.into()));
    assert_eq!(sink("%N/%3t.%%.%q%"), Destination::File("n2/003.%.%q%".into()));
    assert_eq!([sink("%J-%s-%2j"), sink(r"a\%t")], [here("7.0.4-0.4-07"), here("a%t")]);
    assert_eq!([sink("none"), sink("2")], [(); 2].map(|()| Destination::File("/dev/null".into())));
    assert_eq!(sink("3"), Destination::Launcher(Target::Standard(Stream::Stderr)));
}

#[test]
fn merged_errors_keep_their_own_label_and_go_where_the_output_does() {
    let name = Pattern::literal("100%r").then(pattern("/%G/rank.%R/%s")).within(b"/w");
    let (label, to) = errors(OutputRules {
        label: Label::Pattern(pattern("%r %g %p %h %n <%s> %%")),
        stdout: Some(Files::OnNode { name, copy: true }),
        merges_stderr: true,
        ..OutputRules::default()
    });
    assert_eq!(label, "3 4 1 n2 brood-7-0f0@5 <stderr> %");
    assert_eq!(to, [Destination::NewFile("/w/100%r/5/rank.03/stdout".into()), STDOUT]);
}

#[test]
fn what_a_pattern_cannot_mean_is_named() {
    for (text, named) in [("out.%q", "`%q`"), ("out%", "`%`"), ("%i.log", "%i"), ("", "empty")] {
        assert!(Pattern::parse_name(text.as_bytes()).unwrap_err().contains(named), "{text}");
    }
}

#[test]
fn exit_codes_are_listed_as_hydra_does_but_none_that_is_unknown() {
    let (layout, mut list) =
        (Layout::of_hosts(&["a", "a", "b", "c"].map(String::from)), ExitList::default());
    assert_eq!(list.text("head"), None);
    (0..3).for_each(|node| list.expect(ExitCodes::Hydra, (WORLD, node), &layout, node));
    list.ended((WORLD, 1), &[(2, Exit::Signal(11))]);
    list.ended((WORLD, 0), &[(1, Exit::Code(3))]);
    assert_eq!(list.text("head").unwrap(), "[mpiexec@head] Exit codes: [a] 0,768\n[b] 11\n");
}

/// A keeper with two ranks, and the launcher's standard output.
struct Console {
    keeper: Keeper,
    now: Duration,
    unfinished: Option<Writer>,
    text: String,
}

impl Console {
    fn new(labels: [&str; 2]) -> Self {
        let setup = KeeperSetup { host: "n1".into(), in_step: false, slurm_signals_ranks: false };
        let mut keeper = Keeper::new(setup);
        let pipe = |rank: u32| Pipe {
            id: PipeId(rank as usize),
            rank,
            stream: Stream::Stdout,
            to: vec![STDOUT],
            label: pattern(labels[rank as usize]),
            ends_last_line: false,
            buffering: Buffering::Briefly,
            is_terminal: false,
            reads_input: rank == 0,
        };
        let forked = Forked { pipes: vec![pipe(0), pipe(1)], ..Forked::default() };
        keeper.handle(Event::Forked(WORLD, forked));
        Self { keeper, now: Duration::ZERO, unfinished: None, text: String::new() }
    }

    fn write(&mut self, rank: usize, text: &str) -> &mut Self {
        self.keeper.handle(Event::Read(PipeId(rank), Bytes::copy_from_slice(text.as_bytes())));
        self
    }

    /// Lets time pass with the pipes empty, and gives all that has been shown.
    fn wait(&mut self, milliseconds: u64) -> &str {
        while self.keeper.next_read().is_some() {}
        self.now += Duration::from_millis(milliseconds);
        self.keeper.set_time(self.now);
        self.keeper.expire();
        while let Some(action) = self.keeper.next_action() {
            if let Action::Send(FromKeeper::Output(heading, text)) = action {
                let all = [&heading.lead(&text, &mut self.unfinished), &text[..]].concat();
                self.text += str::from_utf8(&all).unwrap();
            }
        }
        &self.text
    }
}

#[test]
fn a_progress_bar_that_never_rests_is_shown_and_gives_way_to_another_rank() {
    let mut console = Console::new(["a%t ", "b "]);
    assert_eq!(console.write(0, "\r1").wait(150), "");
    assert_eq!(console.write(0, "\r2").wait(50), "a0 \r1\r2");
    assert_eq!(console.write(0, "\r3").wait(1000), "a0 \r1\r2\r3");
    assert_eq!(
        console.write(1, "news\n").write(0, "\r4\n").wait(0),
        "a0 \r1\r2\r3\nb news\na1 \r4\n"
    );
}

#[test]
fn a_line_is_not_cut_where_the_rank_s_buffer_was_full() {
    let mut console = Console::new(["", ""]);
    let first = "x".repeat(4093) + "\n";
    assert_eq!(console.write(0, &format!("{first}ab")).wait(9000), first);
    assert_eq!(console.write(1, "news\n").write(0, "c\n").wait(0), first + "news\nabc\n");
}

#[test]
fn the_end_of_a_large_piece_is_shown_only_if_it_is_a_bar_or_may_be_a_prompt() {
    let lines = "x".repeat(8000) + "\n";
    let is_shown = |console: &mut Console, rank, end: &str| {
        console.write(rank, &format!("{lines}{end}")).wait(300).ends_with(end)
    };
    let mut console = Console::new(["", ""]);
    assert!(is_shown(&mut console, 0, "go on? ") && is_shown(&mut console, 1, "\r40%"));
    assert!(!is_shown(&mut console, 1, "1, 2, "));
    console.keeper.handle(Event::Order(ToKeeper::Input(Bytes::new())));
    assert!(!is_shown(&mut console, 0, "3, 4, "));
}

#[test]
fn a_line_is_not_cut_because_the_reader_is_slow() {
    let mut console = Console::new(["", ""]);
    let flood = "x".repeat(limits::OUTPUT_WINDOW) + "\n";
    assert!(console.write(0, "ab").write(1, &flood).wait(9000) == flood);
    console.keeper.handle(Event::Order(ToKeeper::Written { length: flood.len(), closed: None }));
    console.wait(0);
    assert!(console.write(1, "news\n").write(0, "c\n").wait(0) == flood + "news\nabc\n");
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn each_line_is_one_rank_s_and_only_a_pause_cuts_it(
        writes in prop::collection::vec((0..2usize, "[ab\n]{0,6}"), 0..12),
        pause in prop::sample::select(vec![0, 300]),
    ) {
        let (mut console, mut written) = (Console::new(["0:", "1:"]), [String::new(), String::new()]);
        for (rank, text) in writes.into_iter().chain([(0, "\n".into()), (1, "\n".into())]) {
            console.write(rank, &text).wait(pause);
            written[rank] += &text;
        }
        let mut shown = [String::new(), String::new()];
        for line in console.text.split_inclusive('\n') {
            let (rank, text) = line.split_once(':').unwrap();
            shown[rank.parse::<usize>().unwrap()] += text;
        }
        let uncut = |text: String| if pause > 0 { text.replace('\n', "") } else { text };
        prop_assert_eq!(shown.map(uncut), written.map(uncut));
    }
}
