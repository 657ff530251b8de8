//! Sets of byte ranges, and alignment arithmetic.

use rangemap::RangeSet;

pub type Span = std::ops::Range<u64>;

pub const EVERYTHING: Span = 0..u64::MAX;

pub fn length(span: &Span) -> u64 {
    span.end.saturating_sub(span.start)
}

pub fn overlap(a: &Span, b: &Span) -> Span {
    a.start.max(b.start)..a.end.min(b.end)
}

pub fn round_down(value: u64, unit: u64) -> u64 {
    value - value % unit
}

pub fn round_up(value: u64, unit: u64) -> u64 {
    value.div_ceil(unit).saturating_mul(unit)
}

/// The whole units that `span` touches.
pub fn widen(span: &Span, unit: u64) -> Span {
    round_down(span.start, unit)..round_up(span.end, unit)
}

/// The whole units inside `span`; may be empty.
pub fn narrow(span: &Span, unit: u64) -> Span {
    round_up(span.start, unit)..round_down(span.end, unit)
}

/// Cuts `span` at every multiple of `unit`.
pub fn cut(span: &Span, unit: u64) -> impl Iterator<Item = Span> + use<> {
    let (mut at, end) = (span.start, span.end);
    std::iter::from_fn(move || {
        let piece = at..round_down(at, unit).saturating_add(unit).min(end);
        at = piece.end;
        (!piece.is_empty()).then_some(piece)
    })
}

/// Disjoint ranges that never touch. Unlike `RangeSet`, it accepts empty spans.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ranges(RangeSet<u64>);

impl Ranges {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn total(&self) -> u64 {
        self.iter().map(|span| length(&span)).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = Span> + '_ {
        self.0.iter().cloned()
    }

    /// The parts of `span` that are in the set.
    pub fn within(&self, span: &Span) -> impl Iterator<Item = Span> + '_ {
        let span = span.start..span.end.max(span.start);
        self.0.overlapping(span.clone()).map(move |held| overlap(held, &span)).filter(|part| !part.is_empty())
    }

    pub fn touches(&self, span: &Span) -> bool {
        self.within(span).next().is_some()
    }

    pub fn covers(&self, span: &Span) -> bool {
        span.is_empty() || self.within(span).next().as_ref() == Some(span)
    }

    /// The parts of `span` that are not in the set.
    pub fn gaps(&self, span: &Span) -> Vec<Span> {
        if span.is_empty() { Vec::new() } else { self.0.gaps(span).collect() }
    }

    pub fn insert(&mut self, span: Span) {
        if !span.is_empty() {
            self.0.insert(span);
        }
    }

    pub fn remove(&mut self, span: &Span) {
        if !span.is_empty() {
            self.0.remove(span.clone());
        }
    }

    pub fn extend(&mut self, spans: impl IntoIterator<Item = Span>) {
        self.0.extend(spans.into_iter().filter(|span| !span.is_empty()));
    }

    /// A superset with at most `most` ranges, made by closing the smallest gaps.
    pub fn coarsened(&self, most: usize) -> Self {
        let mut gaps: Vec<Span> = self.iter().zip(self.iter().skip(1)).map(|(a, b)| a.end..b.start).collect();
        gaps.sort_by_key(length);
        gaps.truncate(self.0.len().saturating_sub(most));
        self.iter().chain(gaps).collect()
    }
}

impl From<Span> for Ranges {
    fn from(span: Span) -> Self {
        std::iter::once(span).collect()
    }
}

impl FromIterator<Span> for Ranges {
    fn from_iter<I: IntoIterator<Item = Span>>(spans: I) -> Self {
        let mut set = Self::default();
        set.extend(spans);
        set
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn behaves_like_a_bitmap(steps in prop::collection::vec((any::<bool>(), 0..64u64, 0..64u64), 1..40)) {
            let (mut set, mut bits) = (Ranges::default(), [false; 64]);
            for (add, start, end) in steps {
                let span = start..end;
                let held = span.clone().filter(|&at| bits[at as usize]).count() as u64;
                prop_assert_eq!(set.touches(&span), held > 0);
                prop_assert_eq!(set.covers(&span), held == length(&span));
                prop_assert_eq!(set.gaps(&span).iter().map(length).sum::<u64>(), length(&span) - held);
                span.clone().for_each(|at| bits[at as usize] = add);
                if add { set.insert(span) } else { set.remove(&span) }
                let coarse = set.coarsened(2);
                prop_assert!(coarse.iter().count() <= 2 && set.iter().all(|span| coarse.covers(&span)));
            }
            prop_assert_eq!(set.total(), bits.iter().filter(|&&bit| bit).count() as u64);
        }
    }
}
