//! Rotates each head of the new tokens. Keys and values go into the cache, and queries into an
//! `f32` buffer.

use std::ops::Range;

use cubecl::{
    calculate_cube_count_elemwise, ir::FloatKind, prelude::*, server::Handle,
    std::tensor::TensorHandle,
};

use super::{
    cache::{Sink, Storage, alias_sink, bind_sink_of},
    flags::{head_flag, positions_start},
    head::{Head, HeadShape, lane_vec4},
    plan::loose_units,
};
use crate::{
    AttentionInput, AttentionLayer, Packed, RotaryPairs, RotaryShape,
    device::{
        io::{
            codec::Codec,
            input::{Input, Matrix},
            registers::Vec4,
        },
        launch::{
            geometry::{Divisor, divisor},
            operand::{bind_tensor, bind_words, new_tensor, new_words},
        },
    },
};

#[derive(CubeLaunch, CubeType)]
struct Rotary {
    table: Box<[f32]>,
    #[cube(comptime)]
    shape: RotaryShape,
}

#[derive(CubeLaunch, CubeType)]
struct Tokens<F: Float, N: Size> {
    projected: Input<F, N>,
    positions: Box<[i32]>,
    rotary: ComptimeOption<Rotary>,
    /// The new tokens of each sequence.
    count: Divisor,
    capacity: usize,
    slots: usize,
    #[cube(comptime)]
    head: HeadShape,
}

/// The queries, the keys or the values, each of which has its own cubes.
#[derive(CubeLaunch, CubeType)]
struct Part {
    first_cube: usize,
    /// The index of its first head among all the heads of a token.
    first_head: usize,
    heads: Divisor,
    /// The bits of the largest magnitude that its values may have.
    limit: u32,
}

/// The head that a team works on.
#[derive(CubeType)]
struct Item {
    /// Its index among this part's heads, over all tokens.
    index: usize,
    token: usize,
    first_vec4: usize,
    position: usize,
    slot: usize,
    /// The index of its flag.
    flag: usize,
    /// Spare teams repeat the last head, and store only its flag.
    exists: bool,
    is_padding: bool,
}

#[cube]
impl<F: Float, N: Size> Tokens<F, N> {
    fn item(&self, part: &Part) -> Item {
        let unit = (CUBE_POS - part.first_cube) * CUBE_DIM_X as usize + UNIT_POS_X as usize;
        let (team, count) =
            (unit / comptime![self.head.lanes], self.projected.rows * part.heads.value);
        let index = team.min(count - 1);
        let (token, head) = part.heads.div_mod(index);
        let given = u32::reinterpret(self.positions[token]) as usize;
        let position = given.min(self.capacity - 1);
        Item {
            index,
            token,
            first_vec4: (part.first_head + head) * comptime![self.head.vec4s()],
            position,
            slot: (self.count.div(token) * part.heads.value + head) * self.slots + position,
            flag: part.first_head * self.projected.rows + index,
            exists: team < count,
            is_padding: given >= self.capacity,
        }
    }

    fn load(&self, item: &Item, #[comptime] turns: bool) -> Head {
        let mut head = Head::zeroed(self.head);
        #[unroll]
        for i in 0..comptime![2 * self.head.chunks] {
            let vec4 = lane_vec4(i, self.head);
            let mut values = self.projected.floats(item.token, item.first_vec4 + vec4);
            if turns {
                #[comptime]
                match &self.rotary {
                    ComptimeOption::Some(rotary) => {
                        values = self.turned(rotary, item, vec4, values)
                    }
                    ComptimeOption::None => {}
                }
            }
            head.set_vec4(i, values);
        }
        head
    }

    fn turned(&self, rotary: &Rotary, item: &Item, vec4: usize, values: Vec4) -> Vec4 {
        let vec4s = comptime![rotary.shape.dims / 4];
        let is_adjacent = comptime![rotary.shape.pairs == RotaryPairs::Adjacent];
        let partners = if is_adjacent {
            values
        } else {
            let partner = (vec4 + comptime![vec4s / 2]) % vec4s;
            self.projected.floats(item.token, item.first_vec4 + partner)
        };
        let first = 4 * (item.position * comptime![2 * vec4s] + vec4.min(comptime![vec4s - 1]));
        let mut turned = Vec4::empty();
        #[unroll]
        for i in 0..4usize {
            let partner = partners.extract(comptime![i ^ usize::from(is_adjacent)]);
            let (cosine, sine) =
                (rotary.table[first + i], rotary.table[first + comptime![4 * vec4s + i]]);
            turned.insert(i, fma(values.extract(i), cosine, partner * sine));
        }
        select(vec4 < vec4s, turned, values)
    }
}

#[cube(launch_unchecked)]
fn append_heads<F: Float, N: Size>(
    tokens: &Tokens<F, N>,
    parts: Sequence<Part>,
    queries: &mut [Vec4],
    flags: &mut [u32],
    keys: &mut Sink,
    values: &mut Sink,
    cubes: usize,
    positions_start: usize,
    scale: f32,
    #[comptime] key_hadamard_size: usize,
    #[comptime] value_hadamard_size: usize,
    #[define(F)] _dtype: ElemType,
) {
    let key_codec = Codec::new(comptime![keys.storage.format]);
    let value_codec = Codec::new(comptime![values.storage.format]);
    let (query_part, key_part, value_part) = (&parts[0usize], &parts[1usize], &parts[2usize]);
    if CUBE_POS < key_part.first_cube {
        let item = tokens.item(query_part);
        let mut head = tokens.load(&item, true);
        head.hadamard(key_hadamard_size);
        head.multiply(scale);
        flags[item.flag] = head_flag(&head, query_part.limit, item.is_padding);
        if item.exists {
            flags[positions_start + item.token] = u32::reinterpret(tokens.positions[item.token]);
            head.store::<f32>(queries, item.index * comptime![tokens.head.vec4s()]);
        }
    } else if CUBE_POS < value_part.first_cube {
        let item = tokens.item(key_part);
        let mut head = tokens.load(&item, true);
        head.hadamard(key_hadamard_size);
        flags[item.flag] = head_flag(&head, key_part.limit, item.is_padding);
        keys.write(&key_codec, &head, item.slot, item.exists && !item.is_padding);
    } else if CUBE_POS < cubes {
        let item = tokens.item(value_part);
        let mut head = tokens.load(&item, false);
        head.hadamard(value_hadamard_size);
        flags[item.flag] = head_flag(&head, value_part.limit, item.is_padding);
        values.write(&value_codec, &head, item.slot, item.exists && !item.is_padding);
    }
}

pub(super) struct Appended {
    /// The queries, scaled and in the basis of the keys.
    pub queries: TensorHandle,
    /// The [flag](super::flags) of each head.
    pub flags: Handle,
}

pub(super) fn launch(
    client: &Client,
    layer: &AttentionLayer,
    input: &AttentionInput<TensorHandle, TensorHandle>,
    [keys, values]: &[Packed<Handle>; 2],
) -> Appended {
    let cache = &layer.cache;
    let (head, units) = (HeadShape::new(client, cache.head_size()), loose_units(client));
    let [key_limit, value_limit] = cache.limits();
    let all_parts =
        [(layer.query_heads, f32::MAX), (cache.heads(), key_limit), (cache.heads(), value_limit)];
    let projected = Matrix::new(client, &input.projected);
    let (width, rotary) = (projected.width(4), layer.rotary.zip(input.rotary_table.as_ref()));
    let queries = new_tensor(client, &layer.output_shape(), FloatKind::F32.into());
    let flags = new_words(client, positions_start(layer) + layer.all_tokens());
    let (dim, [key_hadamard_size, value_hadamard_size]) =
        (CubeDim::new_1d(units as u32), cache.hadamard_sizes());

    let run = |chosen: Range<usize>, key_sink, value_sink| {
        let (mut parts, mut first_cube, mut first_head) = (SequenceArg::new(), 0, 0);
        for (index, (heads, limit)) in all_parts.into_iter().enumerate() {
            parts.push(PartLaunch::new(first_cube, first_head, divisor(heads), limit.to_bits()));
            if chosen.contains(&index) {
                first_cube += (layer.all_tokens() * heads * head.lanes).div_ceil(units);
            }
            first_head += heads;
        }
        let tokens = TokensLaunch::new(
            projected.bind(width, 0),
            bind_tensor(&input.positions),
            rotary.map(|(shape, table)| RotaryLaunch::new(bind_tensor(table), shape)).into(),
            divisor(layer.tokens),
            cache.capacity(),
            cache.slots(),
            head,
        );
        // SAFETY: the operands were checked against the layer, and the kernel clamps heads and
        // positions. Only the chosen parts have cubes, and their sinks are their own.
        unsafe {
            append_heads::launch_unchecked(
                client,
                calculate_cube_count_elemwise(client, first_cube * units, dim),
                dim,
                width,
                tokens,
                parts,
                bind_tensor(&queries),
                bind_words(&flags),
                key_sink,
                value_sink,
                first_cube,
                positions_start(layer),
                layer.scale,
                key_hadamard_size,
                value_hadamard_size,
                input.projected.dtype,
            );
        }
    };
    let [key_storage, value_storage] = [keys, values].map(|packed| Storage::new(packed, head));
    let (key_sink, first_sink) =
        (bind_sink_of(keys, key_storage), 4 + usize::from(rotary.is_some()));
    if client.properties().hardware.max_bindings as usize >= first_sink + 4 {
        run(0..3, key_sink, bind_sink_of(values, value_storage));
    } else {
        // WebGPU need not bind that many buffers, so the values get a launch of their own.
        run(0..2, key_sink, alias_sink(first_sink, values, value_storage));
        run(2..3, bind_sink_of(values, key_storage), alias_sink(first_sink, values, value_storage));
    }
    Appended { queries, flags }
}
