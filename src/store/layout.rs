//! Where a file's bytes lie. A *lane* is the backing file that holds its stripes on one store.

use crate::base::ranges::{Span, cut};

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub stores: u64,
    pub stripe_size: u64,
}

impl Layout {
    pub fn is_striped(self) -> bool {
        self.stores > 1
    }

    /// Identities are consecutive, so small files go to the stores round-robin.
    pub fn store_of(self, identity: u64, lane: u64) -> usize {
        ((identity % self.stores + lane) % self.stores) as usize
    }

    /// How many of a file's first `size` bytes are in `lane`.
    pub fn lane_length(self, size: u64, lane: u64) -> u64 {
        let round = self.stripe_size * self.stores;
        size / round * self.stripe_size + (size % round).saturating_sub(lane * self.stripe_size).min(self.stripe_size)
    }

    /// The part of `lane` that holds bytes of `span`.
    pub fn lane_span(self, span: &Span, lane: u64) -> Span {
        self.lane_length(span.start, lane)..self.lane_length(span.end, lane)
    }

    /// The ranges of the file that a part of `lane` holds.
    pub fn file_spans(self, part: &Span, lane: u64) -> impl Iterator<Item = Span> + use<> {
        cut(part, self.unbroken()).map(move |piece| {
            let (round, within) = (piece.start / self.stripe_size, piece.start % self.stripe_size);
            let start = (round * self.stores + lane) * self.stripe_size + within;
            start..start + (piece.end - piece.start)
        })
    }

    /// Cuts `span` into pieces that each lie in one lane: piece, lane, and offset in the lane.
    pub fn pieces(self, span: &Span) -> impl Iterator<Item = (Span, u64, u64)> + use<> {
        cut(span, self.unbroken()).map(move |piece| {
            let lane = piece.start / self.stripe_size % self.stores;
            let offset = self.lane_length(piece.start, lane);
            (piece, lane, offset)
        })
    }

    fn unbroken(self) -> u64 {
        if self.is_striped() { self.stripe_size } else { u64::MAX }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn lanes_hold_each_byte_once(stores in 1..6u64, start in 0..500u64, len in 1..500u64) {
            let (layout, span) = (Layout { stores, stripe_size: 16 }, start..start + len);
            let lane_bytes = (0..stores).map(|lane| layout.lane_span(&span, lane).count() as u64);
            prop_assert_eq!(lane_bytes.sum::<u64>(), len);
            for (piece, lane, offset) in layout.pieces(&span) {
                let back: Vec<Span> = layout.file_spans(&(offset..offset + piece.end - piece.start), lane).collect();
                prop_assert_eq!(back, std::slice::from_ref(&piece));
            }
        }
    }
}
