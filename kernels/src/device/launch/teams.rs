//! Dividing work among units, and reducing over teams of them.

use cubecl::{calculate_cube_count_elemwise, features::Plane, ir::DeviceProperties, prelude::*};

const GPU_CUBE: usize = 256;

/// On a GPU, neighbouring units take neighbouring items, so that their loads coalesce. On the CPU
/// runtime a unit is a thread, and takes one long range instead.
#[derive(CubeLaunch, CubeType)]
pub(crate) struct Spread {
    pub count: usize,
    cpu_rounds: usize,
    #[cube(comptime)]
    on_cpu: bool,
    /// The items that a unit takes at once, to have that many loads in flight.
    #[cube(comptime)]
    pub batch: usize,
}

#[cube]
impl Spread {
    pub fn rounds(&self) -> usize {
        if comptime![self.on_cpu] { self.cpu_rounds } else { 1usize.runtime() }
    }

    /// The item for slot `index` of a batch. It may be past `count`.
    pub fn item(&self, round: usize, #[comptime] index: usize) -> usize {
        if comptime![self.on_cpu] {
            UNIT_POS_X as usize * self.cpu_rounds + round
        } else {
            (CUBE_POS * self.batch + index) * CUBE_DIM_X as usize + UNIT_POS_X as usize
        }
    }

    /// Spare units repeat the last item, which keeps the code free of branches.
    pub fn item_or_last(&self, round: usize, #[comptime] index: usize) -> usize {
        self.item(round, index).min(self.count - 1)
    }
}

pub(crate) struct Dispatch {
    pub cubes: CubeCount,
    pub units: CubeDim,
    pub spread: SpreadLaunch,
}

pub(crate) fn dispatch(client: &Client, count: usize, batch: usize) -> Dispatch {
    dispatch_in(client, count, batch, GPU_CUBE)
}

pub(crate) fn dispatch_in(client: &Client, count: usize, batch: usize, cube: usize) -> Dispatch {
    let hardware = &client.properties().hardware;
    match hardware.num_cpu_cores {
        Some(cores) => Dispatch {
            cubes: CubeCount::new_single(),
            units: CubeDim::new_1d(cores),
            spread: SpreadLaunch::new(count, count.div_ceil(cores as usize), true, 1),
        },
        None => {
            let units = CubeDim::new_1d(hardware.max_units_per_cube.min(cube as u32));
            Dispatch {
                cubes: calculate_cube_count_elemwise(client, count.div_ceil(batch), units),
                units,
                spread: SpreadLaunch::new(count, 1, false, batch),
            }
        }
    }
}

/// The most units that can reduce together without a barrier: 1 where there are no planes.
pub(crate) fn widest_team(client: &Client) -> usize {
    plane_team(client.properties())
}

/// The same in a kernel.
pub(crate) fn plane_team(device: &DeviceProperties) -> usize {
    match device.features.plane.contains(Plane::Ops) {
        true => device.hardware.plane_size_min.clamp(1, 32) as usize,
        false => 1,
    }
}

/// The size of a cube of [`dispatch`], if a whole cube can reduce as one team on this device.
pub(crate) fn cube_team(client: &Client) -> Option<usize> {
    let hardware = &client.properties().hardware;
    let has_room = hardware.max_units_per_cube as usize >= GPU_CUBE;
    (hardware.num_cpu_cores.is_none() && widest_team(client) > 1 && has_room).then_some(GPU_CUBE)
}

/// A GPU's streaming multiprocessors, or a guess.
pub(crate) fn processors(client: &Client) -> usize {
    client.properties().hardware.num_streaming_multiprocessors.unwrap_or(64) as usize
}

/// About how many units keep the device busy.
pub(crate) fn busy_units(client: &Client) -> usize {
    let hardware = &client.properties().hardware;
    match (hardware.num_cpu_cores, hardware.num_streaming_multiprocessors) {
        (Some(cores), _) => cores as usize,
        (None, Some(multiprocessors)) => 512 * multiprocessors as usize,
        (None, None) if widest_team(client) == 1 => 4 * GPU_CUBE,
        (None, None) => 1 << 16,
    }
}

/// The maximum over `lanes` neighbouring units, given to each. A team that is wider than
/// [`widest_team`] must be the whole cube.
#[cube]
pub(crate) fn team_max<T: Numeric>(value: T, #[comptime] lanes: usize) -> T {
    let device = cubecl::frontend::comptime::device_properties().comptime();
    let shuffled = comptime![lanes.min(plane_team(&device))];
    let mut largest = value;
    #[unroll]
    for level in 0..comptime![shuffled.ilog2()] {
        largest = max(largest, plane_shuffle_xor(largest, comptime![1u32 << level]));
    }
    if comptime![shuffled < lanes] {
        let mut parts = Shared::<[T]>::new_slice(comptime![lanes / shuffled]);
        if (UNIT_POS_X as usize).is_multiple_of(shuffled) {
            parts[UNIT_POS_X as usize / shuffled] = largest;
        }
        sync_cube();
        #[unroll]
        for part in 0..comptime![lanes / shuffled] {
            largest = max(largest, parts[part]);
        }
    }
    largest
}

/// The sum over `lanes` neighbouring units, given to each.
#[cube]
pub(crate) fn team_sum<T: Numeric>(value: T, #[comptime] lanes: usize) -> T {
    let mut sum = value;
    #[unroll]
    for level in 0..comptime![lanes.ilog2()] {
        sum += plane_shuffle_xor(sum, comptime![1u32 << level]);
    }
    sum
}

/// The bitwise or over `count` neighbouring teams of `lanes`, in one plane, given to each.
#[cube]
pub(crate) fn teams_or(value: u32, #[comptime] lanes: usize, #[comptime] count: usize) -> u32 {
    let mut joined = value;
    #[unroll]
    for level in 0..comptime![count.ilog2()] {
        joined |= plane_shuffle_xor(joined, comptime![(lanes as u32) << level]);
    }
    joined
}
