//! The `key=value` pairs of one message, in either dialect.

use crate::model::shown;
use crate::wire::Malformed;
use bytes::Bytes;
use std::collections::BTreeMap;
use std::str::FromStr;

#[derive(Default)]
pub struct Fields(pub Vec<(Bytes, Bytes)>);

pub fn number<T: FromStr>(digits: &[u8]) -> Option<T> {
    std::str::from_utf8(digits).ok()?.parse().ok()
}

impl Fields {
    pub fn find(&self, key: &str) -> Option<Bytes> {
        self.0.iter().find(|(name, _)| name == key).map(|(_, value)| value.clone())
    }

    pub fn text(&self, key: &str) -> Result<Bytes, Malformed> {
        self.find(key).ok_or_else(|| Malformed(format!("a message lacks its `{key}`")))
    }

    pub fn number<T: FromStr>(&self, key: &str) -> Result<T, Malformed> {
        let text = self.text(key)?;
        number(text.trim_ascii())
            .ok_or_else(|| Malformed(format!("{key}={} is not a number in range", shown(&text))))
    }

    /// The values of `prefix0`, `prefix1` and so on, which must be as many as the field `count`
    /// says, if it is there. Clients differ on whether to count from 0 or from 1.
    pub fn list(&self, prefix: &str, count: &str) -> Result<Vec<Bytes>, Malformed> {
        let numbered = self.0.iter().filter_map(|(name, value)| {
            Some((number::<u32>(name.strip_prefix(prefix.as_bytes())?)?, value.clone()))
        });
        let values: BTreeMap<_, _> = numbered.collect();
        let stated = if self.find(count).is_some() { self.number(count)? } else { values.len() };
        if stated != values.len() {
            let found = values.len();
            return Err(Malformed(format!(
                "{count}={stated}, but there are {found} of `{prefix}`"
            )));
        }
        Ok(values.into_values().collect())
    }

    /// Two lists that make keys and their values.
    pub fn pairs(
        &self,
        prefixes: [&str; 2],
        count: &str,
    ) -> Result<Vec<(Bytes, Bytes)>, Malformed> {
        let (keys, values) = (self.list(prefixes[0], count)?, self.list(prefixes[1], count)?);
        if keys.len() != values.len() {
            return Err(Malformed(format!("a `{}` lacks its value", prefixes[0])));
        }
        Ok(keys.into_iter().zip(values).collect())
    }
}

/// One code for each process asked for, 0 if it was started. Absent when all were, since clients
/// assume so, and when the list would not fit their 1024-byte buffers.
pub fn error_codes(started: &[(u32, u32)]) -> Option<String> {
    let asked: u32 = started.iter().map(|&(_, asked)| asked).sum();
    if asked > 400 || started.iter().all(|(started, asked)| started == asked) {
        return None;
    }
    let codes = started.iter().flat_map(|&(started, asked)| {
        (0..asked).map(move |process| if process < started { "0" } else { "1" })
    });
    Some(codes.collect::<Vec<_>>().join(","))
}
