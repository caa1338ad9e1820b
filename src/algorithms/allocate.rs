//! A greedy knapsack: sharing bytes among weights so that their errors sum to the least.

use std::{cmp::Ordering, collections::BinaryHeap};

/// What one scheme would make of one weight.
#[derive(Clone, Copy)]
pub(crate) struct Offer {
    pub bytes: usize,
    pub cost: f64,
}

/// A weight's move to another offer.
#[derive(PartialEq)]
struct Upgrade {
    gain_per_byte: f64,
    weight: usize,
    offer: usize,
}

impl Eq for Upgrade {}

impl Ord for Upgrade {
    fn cmp(&self, other: &Self) -> Ordering {
        self.gain_per_byte.total_cmp(&other.gain_per_byte).then(other.weight.cmp(&self.weight))
    }
}

impl PartialOrd for Upgrade {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// The smallest of the offers that `is_allowed`, and of those the best.
pub(crate) fn smallest(offers: &[Offer], is_allowed: impl Fn(&Offer) -> bool) -> Option<usize> {
    let allowed = offers.iter().enumerate().filter(|(_, offer)| is_allowed(offer));
    allowed
        .min_by(|(_, a), (_, b)| a.bytes.cmp(&b.bytes).then(a.cost.total_cmp(&b.cost)))
        .map(|(index, _)| index)
}

/// An offer for each weight. It starts from the smallest, and takes the upgrade that gains most for
/// each byte while any fits in `spare`.
pub(crate) fn allocate(weights: &[Vec<Offer>], mut spare: usize) -> Vec<usize> {
    let mut chosen = Vec::from_iter(weights.iter().filter_map(|offers| smallest(offers, |_| true)));
    let best = |weight: usize, now: usize, spare: usize| {
        let now = weights[weight][now];
        let upgrades = weights[weight].iter().enumerate().filter_map(|(offer, next)| {
            let more = next.bytes.checked_sub(now.bytes).filter(|&more| more <= spare)?;
            let gain_per_byte = (now.cost - next.cost) / more as f64;
            (gain_per_byte > 0.0).then_some(Upgrade { gain_per_byte, weight, offer })
        });
        upgrades.max()
    };
    let firsts = chosen.iter().enumerate().filter_map(|(weight, &now)| best(weight, now, spare));
    let mut upgrades = BinaryHeap::from_iter(firsts);
    while let Some(Upgrade { weight, offer, .. }) = upgrades.pop() {
        let more = weights[weight][offer].bytes - weights[weight][chosen[weight]].bytes;
        if more <= spare {
            (chosen[weight], spare) = (offer, spare - more);
        }
        upgrades.extend(best(weight, chosen[weight], spare));
    }
    chosen
}
