//! How far each layer has written, so that no step reads what an earlier text left behind.

use std::ops::Range;

use crate::{Error, Result};

/// The positions that one step takes in each sequence.
#[derive(Debug)]
pub(crate) struct Span {
    pub ranges: Vec<Range<usize>>,
    /// The cache's [`Progress::cuts`] when it was made.
    pub cuts: u64,
}

#[derive(Debug)]
pub(crate) struct Progress {
    /// How often a sequence has lost tokens.
    pub cuts: u64,
    /// For each layer that has ever attended, the tokens that it has of each sequence.
    written: Vec<Option<Vec<usize>>>,
}

impl Progress {
    pub fn new(layers: usize) -> Self {
        Self { cuts: 0, written: vec![None; layers] }
    }

    pub fn cut(&mut self, sequence: usize, length: usize) {
        self.cuts += 1;
        for written in self.written.iter_mut().flatten() {
            written[sequence] = written[sequence].min(length);
        }
    }

    pub fn check(&self, layer: usize, span: &Span) -> Result<()> {
        const NAME: &str = "a step of the cache";
        if span.cuts != self.cuts {
            let actual = "one from before `clear` or `truncate`".into();
            return Err(Error::setting(NAME, "one of its present tokens", actual));
        }
        for (sequence, range) in span.ranges.iter().enumerate() {
            let written = self.written[layer].as_ref().map_or(0, |written| written[sequence]);
            if written < range.start && !range.is_empty() {
                let actual = format!(
                    "one at position {} of sequence {sequence}, of which layer {layer} has {written} \
                     tokens; after a step that failed, `truncate` to that",
                    range.start
                );
                return Err(Error::setting(NAME, "one that follows the last", actual));
            }
        }
        Ok(())
    }

    pub fn note(&mut self, layer: usize, span: &Span) {
        let written = self.written[layer].get_or_insert_with(|| vec![0; span.ranges.len()]);
        for (written, range) in written.iter_mut().zip(&span.ranges) {
            if !range.is_empty() {
                *written = range.end.max(*written);
            }
        }
    }

    /// The layers that have attended, which a recorded graph may write to as well.
    pub fn used_layers(&self) -> Vec<usize> {
        (0..self.written.len()).filter(|&layer| self.written[layer].is_some()).collect()
    }
}
