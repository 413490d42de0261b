//! The topics of the latest complaints, so that each is made once.

use crate::model::limits;
use std::collections::VecDeque;

#[derive(Default)]
pub struct Topics(VecDeque<String>);

impl Topics {
    /// Remembers a topic, and says whether it is new.
    pub fn insert(&mut self, topic: String) -> bool {
        if self.0.contains(&topic) {
            return false;
        }
        if self.0.len() == limits::REMEMBERED_COMPLAINTS {
            self.0.pop_front();
        }
        self.0.push_back(topic);
        true
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
