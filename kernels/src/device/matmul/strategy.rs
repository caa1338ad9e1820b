//! The ways to run a matmul, by name. Each kernel lists its tiles with the likeliest first.

use std::{env, fmt, sync::LazyLock};

use super::{Product, cmma, fma, mma};
use crate::{Error, Result};

/// The most that are timed for one matmul, as each must first be compiled.
const SHORTLIST: usize = 3;

const KERNELS: [&str; 8] =
    ["wgmma", "wgmma_fp8", "wgmma_int8", "mma", "cmma", "resident", "staged", "direct"];
const VARIABLE: &str = "CUBEQUANT_MATMUL";
const UNTUNED: &str = "untuned";

static FORCED: LazyLock<Option<String>> =
    LazyLock::new(|| env::var(VARIABLE).ok().filter(|name| !name.is_empty()));

fn kernel_of(name: &str) -> &str {
    name.split_once('-').map_or(name, |(kernel, _)| kernel)
}

/// Whether this is a kernel's name, alone or with the three sizes of a tile.
fn is_well_formed(name: &str) -> bool {
    let is_tile =
        |sizes: &str| sizes.split('x').map(|size| size.parse::<usize>().is_ok()).eq([true; 3]);
    KERNELS.contains(&kernel_of(name)) && name.split_once('-').is_none_or(|(_, tile)| is_tile(tile))
}

/// Checks that `CUBEQUANT_MATMUL`, if it is set, could name a strategy.
#[doc(hidden)]
pub fn check_forced_strategy() -> Result<()> {
    match FORCED.as_deref() {
        Some(name) if name != UNTUNED && !is_well_formed(name) => {
            let expected = format!(
                "`{UNTUNED}`, or one of {}, alone or with a tile as in `mma-16x64x4`",
                KERNELS.join(", ")
            );
            Err(Error::unsupported_type(VARIABLE, &expected, &format!("`{name}`")))
        }
        _ => Ok(()),
    }
}

/// A kernel with its tile.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Strategy {
    Mma(mma::Plan),
    Cmma(cmma::Plan),
    Resident(fma::ResidentPlan),
    Staged(fma::StagedPlan),
    Direct,
}

/// Whether a kernel is a likely winner, and its strategies.
type Listing = (bool, Vec<Strategy>);

fn by_kernel(product: Product<'_>) -> impl Iterator<Item = Listing> {
    fn listed<P>(plans: Vec<P>, wrap: fn(P) -> Strategy) -> Vec<Strategy> {
        plans.into_iter().map(wrap).collect()
    }
    let kernels: [fn(Product<'_>) -> Listing; 6] = [
        |it| (mma::suits_warpgroups(it), listed(mma::Plan::for_warpgroups(it), Strategy::Mma)),
        |it| (true, listed(mma::Plan::for_planes(it), Strategy::Mma)),
        |it| (cmma::is_worthwhile(it), listed(cmma::Plan::all(it), Strategy::Cmma)),
        |it| (fma::suits_resident(it), listed(fma::ResidentPlan::all(it), Strategy::Resident)),
        |it| (true, listed(fma::StagedPlan::all(it), Strategy::Staged)),
        |it| (true, Vec::from_iter(fma::can_run_direct(it).then_some(Strategy::Direct))),
    ];
    // Only the first can round its input, and only the last suits the CPU runtime.
    let range = match product.client.properties().hardware.num_cpu_cores {
        _ if product.input_format.is_some() => 0..1,
        Some(_) => kernels.len() - 1..kernels.len(),
        None => 0..kernels.len(),
    };
    range.map(move |index| kernels[index](product))
}

impl Strategy {
    pub fn all(product: Product<'_>) -> Vec<Self> {
        by_kernel(product).flat_map(|kernel| kernel.1).collect()
    }

    /// Those that are worth timing. The first is the best guess.
    pub fn shortlist(product: Product<'_>) -> Vec<Self> {
        let mut kernels = by_kernel(product).filter(|(_, all)| !all.is_empty());
        let (is_likely, first) = kernels.next().expect("`staged` or `direct` runs any matmul");
        let mut next_likely = || kernels.find(|kernel| kernel.0).map(|kernel| kernel.1);
        let is_for_batches = matches!(first[0], Self::Cmma(_)) || mma::suits_warpgroups(product);
        // Where a kernel for batches takes over depends on the device and on the format.
        let is_close = (3..=32).contains(&product.batch.rows);
        let (mut all, rival) = match is_likely {
            true => (first, (is_close && is_for_batches).then(next_likely).flatten()),
            false => (next_likely().unwrap_or_default(), is_close.then_some(first)),
        };
        all.truncate(SHORTLIST - usize::from(rival.is_some()));
        all.extend(rival.map(|others| others[0]));
        all
    }

    /// The one that `CUBEQUANT_MATMUL` names, if it can run this matmul.
    pub fn forced(product: Product<'_>) -> Option<Self> {
        match FORCED.as_deref()? {
            UNTUNED => Some(Self::shortlist(product)[0]),
            name => Self::all(product).into_iter().find(|strategy| strategy.is_called(name)),
        }
    }

    /// A kernel's name alone stands for any of its tiles.
    pub fn is_called(&self, name: &str) -> bool {
        let whole = self.to_string();
        whole == name || kernel_of(&whole) == name
    }

    pub fn launch(&self, product: Product<'_>) {
        match *self {
            Self::Mma(plan) => mma::launch(product, plan),
            Self::Cmma(plan) => cmma::launch(product, plan),
            Self::Resident(plan) => fma::launch_resident(product, plan),
            Self::Staged(plan) => fma::launch_staged(product, plan),
            Self::Direct => fma::launch_direct(product),
        }
    }
}

impl fmt::Display for Strategy {
    /// The kernel, a cube's input rows by its weight rows, and how many parts share the columns.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kernel, [inputs, weights, parts]) = match self {
            Self::Mma(plan) => (plan.kernel_name(), plan.sizes()),
            Self::Cmma(plan) => ("cmma", plan.sizes()),
            Self::Resident(plan) => ("resident", plan.sizes()),
            Self::Staged(plan) => ("staged", plan.sizes()),
            Self::Direct => return f.write_str("direct"),
        };
        write!(f, "{kernel}-{inputs}x{weights}x{parts}")
    }
}
