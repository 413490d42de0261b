//! Labels and names of files that differ from rank to rank.

use super::{Source, Stream};
use crate::model::shown;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// Text with fields in it, as in `out.%r`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pattern(Vec<Piece>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Piece {
    Text(Bytes),
    Field(Field),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Field {
    Rank,
    /// With zeros before it, to as many digits as its world's size has.
    PaddedRank,
    /// Counts the family's worlds from 0, as hydra does.
    World,
    /// Counts them from 1, as Open MPI does.
    WorldFromOne,
    Namespace,
    /// Counts the world's nodes from 0.
    Node,
    Host,
    /// `stdout` or `stderr`.
    Stream,
    Pid,
    /// Whole seconds since the rank was started.
    Elapsed,
    /// As in `Thu Dec 31 00:38:20 2026`.
    Date,
    /// As in `2026-12-31 00:38:20`.
    NumericDate,
}

/// The letter that follows the `%` of each field.
const LETTERS: [(u8, Field); 12] = [
    (b'r', Field::Rank),
    (b'R', Field::PaddedRank),
    (b'g', Field::World),
    (b'G', Field::WorldFromOne),
    (b'n', Field::Namespace),
    (b'p', Field::Node),
    (b'h', Field::Host),
    (b's', Field::Stream),
    (b'i', Field::Pid),
    (b't', Field::Elapsed),
    (b'd', Field::Date),
    (b'D', Field::NumericDate),
];

impl Pattern {
    /// Reads a user's pattern for a label.
    pub fn parse(text: &[u8]) -> Result<Self, String> {
        let (mut pieces, mut rest) = (Vec::new(), text);
        while let Some(at) = rest.iter().position(|&byte| byte == b'%') {
            pieces.push(Piece::Text(Bytes::copy_from_slice(&rest[..at])));
            let letter = rest.get(at + 1);
            pieces.push(match LETTERS.iter().find(|(known, _)| Some(known) == letter) {
                Some(&(_, field)) => Piece::Field(field),
                None if letter == Some(&b'%') => Piece::Text("%".into()),
                None => {
                    return Err(format!(
                        "`{}` in `{}` stands for nothing: use %r for the rank, %h for its host, %g \
                         for its world, or %% for a percent sign",
                        shown(&rest[at..rest.len().min(at + 2)]),
                        shown(text)
                    ));
                }
            });
            rest = &rest[at + 2..];
        }
        pieces.push(Piece::Text(Bytes::copy_from_slice(rest)));
        Ok(Self::of_pieces(pieces))
    }

    /// Reads a user's pattern for a file, whose name is fixed before the rank starts.
    pub fn parse_name(text: &[u8]) -> Result<Self, String> {
        let pattern = Self::parse(text)?;
        if text.is_empty() {
            return Err("the name of a file cannot be empty".into());
        }
        if pattern.has(Field::Pid) || pattern.has_date() {
            return Err(format!("`{}` cannot name a file by %i, %d or %D: use %r", shown(text)));
        }
        Ok(pattern)
    }

    /// Text in which a `%` is only that.
    pub fn literal(text: impl Into<Bytes>) -> Self {
        Self::of_pieces([Piece::Text(text.into())])
    }

    /// This, and then another.
    pub fn then(self, next: Self) -> Self {
        Self::of_pieces(self.0.into_iter().chain(next.0))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_date(&self) -> bool {
        self.has(Field::Date) || self.has(Field::NumericDate)
    }

    fn has(&self, field: Field) -> bool {
        self.0.contains(&Piece::Field(field))
    }

    /// As a name that means the same in any directory.
    pub fn within(self, directory: &[u8]) -> Self {
        match self.0.first() {
            Some(Piece::Text(start)) if start.starts_with(b"/") => self,
            _ => Self::literal([directory, b"/"].concat()).then(self),
        }
    }

    /// With the fields filled in that have a value.
    pub fn fill(&self, value: impl Fn(Field) -> Option<String>) -> Self {
        Self::of_pieces(self.0.iter().map(|piece| match piece {
            &Piece::Field(field) => value(field).map_or(piece.clone(), |v| Piece::Text(v.into())),
            Piece::Text(_) => piece.clone(),
        }))
    }

    /// The text, without the fields that are left.
    pub fn text(&self) -> Bytes {
        let texts = self.0.iter().filter_map(|piece| match piece {
            Piece::Text(text) => Some(&text[..]),
            Piece::Field(_) => None,
        });
        texts.collect::<Vec<_>>().concat().into()
    }

    /// With all filled in that is known before the rank starts.
    pub(super) fn of(&self, Source { proc, stream, layout, node }: Source) -> Self {
        self.fill(|field| {
            Some(match field {
                Field::Rank => proc.rank.to_string(),
                Field::PaddedRank => format!("{:01$}", proc.rank, layout.size().to_string().len()),
                Field::World => proc.world.fork.to_string(),
                Field::WorldFromOne => (proc.world.fork + 1).to_string(),
                Field::Namespace => proc.world.namespace(),
                Field::Node => node.to_string(),
                Field::Host => layout.name(node),
                Field::Stream if stream == Stream::Stdout => "stdout".into(),
                Field::Stream => "stderr".into(),
                Field::Pid | Field::Elapsed | Field::Date | Field::NumericDate => return None,
            })
        })
    }

    pub(super) fn file_name(&self) -> Bytes {
        self.fill(|field| (field == Field::Elapsed).then(|| "0".into())).text()
    }

    /// Joins neighbouring texts, so that patterns which mean the same are equal.
    fn of_pieces(all: impl IntoIterator<Item = Piece>) -> Self {
        let mut pieces = Vec::new();
        for piece in all {
            match (pieces.last_mut(), piece) {
                (_, Piece::Text(text)) if text.is_empty() => {}
                (Some(Piece::Text(last)), Piece::Text(text)) => {
                    *last = [&last[..], &text].concat().into();
                }
                (_, piece) => pieces.push(piece),
            }
        }
        Self(pieces)
    }
}
