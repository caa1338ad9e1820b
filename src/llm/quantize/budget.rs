//! Choosing each weight's scheme, for the least divergence within an average of bits.

use std::collections::{BTreeMap, HashMap};

use cubequant::{Layout, Scheme};

use crate::{
    Checkpoint, Error, Result,
    algorithms::allocate::{Offer, allocate},
    llm::Export,
};

pub(super) struct Choices {
    /// The schemes that each weight can have, with its size in each.
    candidates: BTreeMap<String, Vec<(Scheme, usize)>>,
    /// The bytes that are left when each has its smallest.
    spare: usize,
}

impl Choices {
    /// `bits` counts all the weights that `planned` packs. Those that are not `measured`, or that the
    /// output gives no choice, keep their schemes.
    pub fn new(
        bits: f64,
        export: &Export,
        planned: &Checkpoint,
        is_measured: impl Fn(&str) -> bool,
    ) -> Result<Self> {
        if !(0.0..f64::INFINITY).contains(&bits) {
            return Err(Error::setting("a budget", "a finite number from 0 up", bits.to_string()));
        }
        let (mut candidates, mut least, mut weights) = (BTreeMap::new(), 0, 0);
        for tensor in planned.tensors().filter(|it| it.scheme.is_some() && it.tied_to.is_none()) {
            let count: usize = tensor.shape.iter().product();
            let cols = tensor.shape[tensor.shape.len() - 1];
            let sized = |scheme: Scheme| {
                let bytes = Layout::new(&scheme, &[count / cols, cols])?.bytes();
                Ok((scheme, bytes))
            };
            let schemes = export.schemes(&tensor.name)?.into_iter();
            let schemes = schemes.filter(|_| is_measured(&tensor.name)).map(sized);
            let schemes = schemes.collect::<Result<Vec<_>>>()?;
            least += schemes.iter().map(|&(_, bytes)| bytes).min().unwrap_or(tensor.bytes);
            weights += count;
            candidates.extend((!schemes.is_empty()).then_some((tensor.name, schemes)));
        }
        let spare =
            ((bits * weights as f64 / 8.0) as usize).checked_sub(least).ok_or_else(|| {
                // Rounded up, so that this many can be met.
                let least = (8000.0 * least as f64 / weights as f64).ceil() / 1000.0;
                Error::Budget {
                    limit: format!("{bits} bits a weight"),
                    least: format!("{least:.3}"),
                }
            })?;
        Ok(Self { candidates, spare })
    }

    pub fn schemes(&self, name: &str) -> Vec<Scheme> {
        self.candidates.get(name).into_iter().flatten().map(|(scheme, _)| scheme.clone()).collect()
    }

    /// `costs` has one for each of a weight's [`schemes`](Self::schemes).
    pub fn choose(&self, costs: &HashMap<String, Vec<f32>>) -> Result<BTreeMap<String, Scheme>> {
        let offers = |(name, schemes): (&String, &Vec<(Scheme, usize)>)| {
            let costs = costs.get(name).ok_or_else(|| Error::Unreached.of_tensor(name))?;
            let offer = |(&(_, bytes), &cost): (_, &f32)| Offer { bytes, cost: cost.into() };
            Ok(schemes.iter().zip(costs).map(offer).collect())
        };
        let offers = self.candidates.iter().map(offers).collect::<Result<Vec<_>>>()?;
        let chosen = self.candidates.iter().zip(allocate(&offers, self.spare));
        Ok(chosen.map(|((name, schemes), at)| (name.clone(), schemes[at].0.clone())).collect())
    }
}
