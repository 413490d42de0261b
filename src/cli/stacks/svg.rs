//! `brood stacks --svg`: the stacks as one tree of calls, with the outermost at the top.

use crate::model::WorldId;
use crate::model::stacks::{Group, RankSet};
use std::collections::BTreeSet;

/// In pixels. A character of the font is 0.6 of its size wide.
const FONT: usize = 13;
const CHARACTER: usize = 8;
const LINE: usize = 17;
const PADDING: usize = 10;
const GAP: usize = 24;
const BOX_HEIGHT: usize = 3 * LINE + PADDING;

/// Longer lines are cut. A box's tooltip has them whole.
const COLUMNS: usize = 44;

/// The fill and the edge of a box that several groups pass through.
const SHARED: (&str, &str) = ("#f1f3f5", "#868e96");

/// Those of the first group, which is the likely culprit.
const FIRST: (&str, &str) = ("#ffe3e3", "#e03131");

/// Those of the other groups, in turn.
const OTHERS: [(&str, &str); 4] = [
    ("#d0ebff", "#1971c2"),
    ("#d3f9d8", "#2f9e44"),
    ("#fff3bf", "#f08c00"),
    ("#e5dbff", "#6741d9"),
];

/// A step, a thread, a call or a note, with the ranks that are in it.
#[derive(Default)]
struct Node {
    name: String,
    place: String,
    ranks: RankSet,
    /// The indices of the groups that those are of.
    groups: BTreeSet<usize>,
    children: Vec<Node>,
}

pub fn render(groups: &[Group]) -> String {
    let mut root = Node::default();
    for (index, group) in groups.iter().enumerate() {
        root.add(index, group);
    }
    let mut shapes = String::new();
    let mut left = GAP;
    for step in &root.children {
        step.draw(&mut shapes, left, GAP);
        left += step.span() + GAP;
    }
    let (width, height) = (left, GAP + (root.depth() - 1) * (BOX_HEIGHT + GAP));
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
         viewBox='0 0 {width} {height}' font-family='monospace' font-size='{FONT}' \
         text-anchor='middle'>\n<rect width='100%' height='100%' fill='white'/>\n{shapes}</svg>\n"
    )
}

fn step_label(step: WorldId) -> (String, String) {
    (format!("step {step}"), String::new())
}

impl Node {
    fn add(&mut self, index: usize, Group { step, ranks, stack, .. }: &Group) {
        for thread in &stack.0 {
            let title = thread.title.iter().map(|title| (title.clone(), String::new()));
            let calls = thread.frames.iter().rev();
            let calls = calls.map(|frame| (frame.function.clone(), frame.place.to_string()));
            let note = thread.note.iter().map(|note| match note.split_once(": ") {
                Some((what, why)) => (format!("[{what}]"), why.into()),
                None => (format!("[{note}]"), String::new()),
            });
            let mut node = &mut *self;
            for (name, place) in
                [step_label(*step)].into_iter().chain(title).chain(calls).chain(note)
            {
                node = node.child(name, place);
                node.ranks.add(ranks);
                node.groups.insert(index);
            }
        }
    }

    fn child(&mut self, name: String, place: String) -> &mut Self {
        let known = self.children.iter().position(|it| it.name == name && it.place == place);
        let index = known.unwrap_or_else(|| {
            self.children.push(Self { name, place, ..Self::default() });
            self.children.len() - 1
        });
        &mut self.children[index]
    }

    fn lines(&self) -> [String; 3] {
        let ranks = match self.ranks.count() {
            1 => self.ranks.to_string(),
            count => format!("{count} {}", self.ranks.to_string().replacen(' ', ": ", 1)),
        };
        [self.name.clone(), self.place.clone(), ranks]
    }

    fn width(&self) -> usize {
        let columns = self.lines().iter().map(|line| line.chars().count()).max().unwrap_or(0);
        columns.min(COLUMNS) * CHARACTER + 2 * PADDING
    }

    fn children_span(&self) -> usize {
        self.children.iter().map(|child| child.span() + GAP).sum::<usize>().saturating_sub(GAP)
    }

    /// The width of the box with all that is below it.
    fn span(&self) -> usize {
        self.width().max(self.children_span())
    }

    fn depth(&self) -> usize {
        1 + self.children.iter().map(Self::depth).max().unwrap_or(0)
    }

    fn colours(&self) -> (&'static str, &'static str) {
        match self.groups.first().filter(|_| self.groups.len() == 1) {
            None => SHARED,
            Some(0) => FIRST,
            Some(index) => OTHERS[(index - 1) % OTHERS.len()],
        }
    }

    fn draw(&self, shapes: &mut String, left: usize, top: usize) {
        let (centre, width, (fill, edge)) = (left + self.span() / 2, self.width(), self.colours());
        let (x, lines) = (centre - width / 2, self.lines());
        let styles = ["font-weight='bold'", "", "fill='#495057'"];
        let shown: Vec<_> = lines.iter().zip(styles).filter(|(line, _)| !line.is_empty()).collect();
        *shapes += &format!(
            "<g><title>{}</title><rect x='{x}' y='{top}' width='{width}' height='{BOX_HEIGHT}' \
             rx='6' fill='{fill}' stroke='{edge}'/>",
            escape(&lines.join("\n"))
        );
        let mut y = top + (BOX_HEIGHT - shown.len() * LINE) / 2 + FONT;
        for (line, style) in shown {
            *shapes += &format!("<text x='{centre}' y='{y}' {style}>{}</text>", escape(&cut(line)));
            y += LINE;
        }
        *shapes += "</g>\n";

        let (bottom, mut left) = (top + BOX_HEIGHT, centre - self.children_span() / 2);
        for child in &self.children {
            let (end, edge, half) = (left + child.span() / 2, child.colours().1, GAP / 2);
            *shapes += &format!(
                "<path d='M{centre} {bottom}v{half}H{end}v{half}' fill='none' stroke='{edge}'/>\n"
            );
            child.draw(shapes, left, bottom + GAP);
            left += child.span() + GAP;
        }
    }
}

fn cut(line: &str) -> String {
    match line.chars().count() {
        ..=COLUMNS => line.into(),
        _ => line.chars().take(COLUMNS - 1).chain(['…']).collect(),
    }
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
