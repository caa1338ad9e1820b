//! Which rows a tile of a matmul takes: in a gathered matmul, some pairs of one expert.
//!
//! A few pairs get a tile each, straight from their ids. More are first sorted by expert into tiles,
//! so that an expert's weights are read once for many tokens. The host never sees an id, so it launches
//! as many tiles as any choice could need, and the empty ones end at once.

use cubecl::{calculate_cube_count_elemwise, ir::UIntKind, prelude::*, std::tensor::TensorHandle};

use crate::{
    ExpertsLayer,
    device::launch::{
        geometry::{Divisor, divisor},
        operand::{bind_tensor, bind_words, new_tensor},
    },
};

/// In the place of a pair, for a tile's spare rows. It is above any number of rows.
const NO_PAIR: u32 = i32::MAX as u32;
const SORTING_UNITS: usize = 128;

#[derive(CubeLaunch, CubeType)]
pub(super) struct Ids {
    words: Box<[u32]>,
    experts: u32,
    /// Whether an id has two words.
    #[cube(comptime)]
    is_wide: bool,
}

#[cube]
impl Ids {
    /// Any id that is out of range reads as the number of experts.
    fn get(&self, index: usize) -> u32 {
        if comptime![self.is_wide] {
            select(
                self.words[2 * index + 1] == 0,
                self.words[2 * index].min(self.experts),
                self.experts,
            )
        } else {
            self.words[index].min(self.experts)
        }
    }
}

fn bind_ids(ids: &TensorHandle, layer: &ExpertsLayer) -> IdsLaunch {
    IdsLaunch::new(bind_words(&ids.handle), layer.experts as u32, ids.dtype.size() == 8)
}

#[derive(CubeLaunch, CubeType)]
pub(super) struct Gathered {
    /// Each tile's expert.
    ids: Ids,
    /// Each tile's pairs, if they are sorted.
    pairs: ComptimeOption<Box<[u32]>>,
    sharing: Divisor,
    outputs: usize,
    /// An argument, because WGSL refuses NaN as a constant.
    nan_bits: u32,
}

#[derive(CubeLaunch, CubeType)]
pub(super) struct Routes {
    gathered: ComptimeOption<Gathered>,
    /// The rows of the output.
    pub rows: usize,
    #[cube(comptime)]
    tile_rows: usize,
}

#[cube]
impl Routes {
    /// The row of the output for a row of a tile. It is past the last if that row is spare.
    pub fn output_row(&self, tile: usize, row: usize) -> usize {
        let place = tile * self.tile_rows + row;
        #[comptime]
        match &self.gathered {
            ComptimeOption::Some(gathered) =>
            {
                #[comptime]
                match &gathered.pairs {
                    ComptimeOption::Some(pairs) => pairs[place] as usize,
                    ComptimeOption::None => select(row == 0, tile, NO_PAIR as usize),
                }
            }
            ComptimeOption::None => place,
        }
    }

    /// The same for the input.
    pub fn input_row(&self, tile: usize, row: usize) -> usize {
        let row = self.output_row(tile, row);
        #[comptime]
        match &self.gathered {
            ComptimeOption::Some(gathered) => gathered.sharing.div(row),
            ComptimeOption::None => row,
        }
    }

    /// Ends the whole cube if its tile has no pairs.
    pub fn end_if_empty(&self, tile: usize) {
        #[comptime]
        if let ComptimeOption::Some(_gathered) = &self.gathered {
            let first = self.output_row(tile, 0usize);
            if first >= self.rows {
                terminate!();
            }
        }
    }

    /// Where the tile's rows of the weight start. That is past the last for an id out of range.
    pub fn first_weight(&self, tile: usize) -> usize {
        #[comptime]
        match &self.gathered {
            ComptimeOption::Some(gathered) => gathered.ids.get(tile) as usize * gathered.outputs,
            ComptimeOption::None => 0usize.runtime(),
        }
    }

    /// `value`, or NaN if the tile's id is out of range.
    pub fn checked(&self, tile: usize, value: f32) -> f32 {
        #[comptime]
        match &self.gathered {
            ComptimeOption::Some(gathered) => {
                let is_known = gathered.ids.get(tile) < gathered.ids.experts;
                select(is_known, value, f32::reinterpret(gathered.nan_bits))
            }
            ComptimeOption::None => value,
        }
    }
}

/// A cube takes an expert, and the last one the ids that are out of range. An expert with `before` pairs
/// ahead of it starts at tile `before / tile_rows + expert`, which leaves room without knowing the
/// others' counts.
#[cube(launch_unchecked)]
fn sort_pairs(
    ids: &Ids,
    tile_ids: &mut [u32],
    pairs: &mut [u32],
    count: usize,
    #[comptime] tile_rows: usize,
) {
    // Spare cubes repeat the last.
    let (expert, unit) = ((CUBE_POS as u32).min(ids.experts), UNIT_POS_X as usize);
    let turns = (count + SORTING_UNITS - 1 - unit) / SORTING_UNITS;
    let mut counts = Vector::<u32, Const<2>>::new(0u32);
    for turn in 0..turns {
        let id = ids.get(turn * SORTING_UNITS + unit);
        counts.insert(0usize, counts.extract(0usize) + u32::cast_from(id < expert));
        counts.insert(1usize, counts.extract(1usize) + u32::cast_from(id == expert));
    }
    let mut shared = Shared::<[Vector<u32, Const<2>>]>::new_slice(SORTING_UNITS);
    shared[unit] = counts;
    sync_cube();
    let (mut totals, mut ahead) = (Vector::<u32, Const<2>>::new(0u32), 0usize);
    for other in 0..SORTING_UNITS {
        totals += shared[other];
        ahead += select(other < unit, shared[other].extract(1usize) as usize, 0usize);
    }
    let (before, found) = (totals.extract(0usize) as usize, totals.extract(1usize) as usize);
    let first = (before / tile_rows + expert as usize) * tile_rows;
    let end = ((before + found) / tile_rows + expert as usize + 1) * tile_rows;
    for turn in 0..turns {
        let pair = turn * SORTING_UNITS + unit;
        if ids.get(pair) == expert {
            pairs[first + ahead] = pair as u32;
            ahead += 1;
        }
    }
    for place in range_stepped(first + unit, end, SORTING_UNITS) {
        if place >= first + found {
            pairs[place] = NO_PAIR;
        }
        if place.is_multiple_of(tile_rows) {
            tile_ids[place / tile_rows] = expert;
        }
    }
}

/// The rows of a matmul, from which a strategy chooses its tiles.
#[derive(Clone, Copy)]
pub(super) struct Batch<'a> {
    /// The input rows that meet the same weights. For experts it is what a tile should hold.
    pub rows: usize,
    /// The outputs of each row.
    pub outputs: usize,
    /// With the dense ids.
    experts: Option<(&'a ExpertsLayer, &'a TensorHandle)>,
}

impl<'a> Batch<'a> {
    pub fn new(rows: usize, outputs: usize) -> Self {
        Self { rows, outputs, experts: None }
    }

    pub fn of_experts(client: &Client, layer: &'a ExpertsLayer, ids: &'a TensorHandle) -> Self {
        // The CPU runtime's barriers are slow, and it gains nothing from larger tiles' reuse of memory.
        let sorts = client.properties().hardware.num_cpu_cores.is_none()
            && layer.tokens > 1
            && 2 * layer.pairs() > layer.experts;
        // With room above the mean, most experts take one tile.
        let rows = (3 * layer.pairs() / layer.experts / 2).clamp(8, 128);
        Self {
            rows: if sorts { rows } else { 1 },
            outputs: layer.outputs(),
            experts: Some((layer, ids)),
        }
    }

    pub fn is_gathered(self) -> bool {
        self.experts.is_some()
    }

    pub fn output_rows(self) -> usize {
        self.experts.map_or(self.rows, |(layer, _)| layer.pairs())
    }

    /// About how many tiles of `tile_rows` have work.
    pub fn busy_tiles(self, tile_rows: usize) -> usize {
        match self.experts {
            Some((layer, _)) if self.rows > 1 => {
                layer.pairs().div_ceil(tile_rows).max(layer.experts / 2)
            }
            _ => self.tiles(tile_rows),
        }
    }

    /// How many are launched.
    pub fn tiles(self, tile_rows: usize) -> usize {
        match self.experts {
            None => self.rows.div_ceil(tile_rows),
            Some((layer, _)) if self.rows == 1 => layer.pairs(),
            Some((layer, _)) => layer.pairs() / tile_rows + layer.experts + 1,
        }
    }

    /// Launches the sort, if there is one.
    pub fn in_tiles(self, client: &Client, rows: usize) -> Tiles<'a> {
        let sorted = self
            .experts
            .filter(|_| self.rows > 1)
            .map(|(layer, ids)| self.sorted(client, layer, ids, rows));
        Tiles { batch: self, count: self.tiles(rows), rows, sorted }
    }

    /// Each tile's id, and each tile's pairs.
    fn sorted(
        self,
        client: &Client,
        layer: &ExpertsLayer,
        ids: &TensorHandle,
        tile_rows: usize,
    ) -> [TensorHandle; 2] {
        let [tile_ids, pairs] = [1, tile_rows]
            .map(|each| new_tensor(client, &[self.tiles(tile_rows), each], UIntKind::U32.into()));
        let units = CubeDim::new_1d(SORTING_UNITS as u32);
        // SAFETY: there is an id for each pair, and the experts' tiles end at `Self::tiles`.
        unsafe {
            sort_pairs::launch_unchecked(
                client,
                calculate_cube_count_elemwise(client, (layer.experts + 1) * SORTING_UNITS, units),
                units,
                bind_ids(ids, layer),
                bind_tensor(&tile_ids),
                bind_tensor(&pairs),
                layer.pairs(),
                tile_rows,
            );
        }
        [tile_ids, pairs]
    }
}

pub(super) struct Tiles<'a> {
    pub batch: Batch<'a>,
    pub count: usize,
    rows: usize,
    sorted: Option<[TensorHandle; 2]>,
}

impl Tiles<'_> {
    pub fn routes(&self) -> RoutesLaunch {
        let gathered = self.batch.experts.map(|(layer, ids)| {
            GatheredLaunch::new(
                bind_ids(self.sorted.as_ref().map_or(ids, |[tile_ids, _]| tile_ids), layer),
                self.sorted.as_ref().map(|[_, pairs]| bind_tensor(pairs)).into(),
                divisor(layer.sharing),
                self.batch.outputs,
                f32::NAN.to_bits(),
            )
        });
        RoutesLaunch::new(gathered.into(), self.batch.output_rows(), self.rows)
    }
}
