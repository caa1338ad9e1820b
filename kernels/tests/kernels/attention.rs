//! Attention over a packed cache, against textbook attention in `f64`.

use cubecl::{
    ir::{FloatKind, IntKind},
    std::tensor::TensorHandle,
};
use cubequant::{
    AttentionInput, AttentionLayer, Error, KvLayout, Packed, RotaryPairs, RotaryShape, device,
    reference, testing,
};
use rstest_reuse::apply;

use crate::{
    backend::{Backend, Executor, backends, read, sample, sweeps, upload},
    data::{Input, Storage},
};

#[derive(Debug, Clone)]
struct Case {
    schemes: [&'static str; 2],
    query_heads: usize,
    key_heads: usize,
    head_size: usize,
    window: Option<usize>,
    rotary: Option<RotaryShape>,
    dtype: FloatKind,
    storage: Storage,
    /// The tokens that each step adds to each sequence.
    steps: Vec<Vec<usize>>,
}

fn usual() -> Case {
    Case {
        schemes: ["f16", "f16"],
        query_heads: 6,
        key_heads: 2,
        head_size: 64,
        window: None,
        rotary: Some(RotaryShape { dims: 64, pairs: RotaryPairs::Halves }),
        dtype: FloatKind::F32,
        storage: Storage::Dense,
        steps: vec![vec![19], vec![1], vec![1]],
    }
}

fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(a, b)| a * b).sum()
}

/// By the matrix's own definition: an entry's sign is the parity of its indices' common bits.
fn hadamard(values: &[f64], size: usize) -> Vec<f64> {
    let entry = |row: usize, col: usize| (-1f64).powi((row & col).count_ones() as i32);
    let product =
        |run: &[f64], row| run.iter().enumerate().map(|(col, x)| entry(row, col) * x).sum::<f64>();
    let rows = values.chunks(size).flat_map(|run| (0..size).map(move |row| product(run, row)));
    rows.map(|value| value / (size as f64).sqrt()).collect()
}

impl Case {
    fn frequencies(&self) -> Vec<f64> {
        let pairs = self.rotary.map_or(0, |rotary| rotary.dims / 2);
        (0..pairs).map(|pair| 0.9f64.powi(pair as i32)).collect()
    }

    /// Each pair as a complex number, times `e^(i * angle)`.
    fn turned(&self, head: &[f64], position: usize) -> Vec<f64> {
        let mut turned = head.to_vec();
        for (pair, frequency) in self.frequencies().into_iter().enumerate() {
            let (re, im) = match self.rotary.unwrap() {
                RotaryShape { dims, pairs: RotaryPairs::Halves } => (pair, pair + dims / 2),
                _ => (2 * pair, 2 * pair + 1),
            };
            let (sine, cosine) = (position as f64 * frequency).sin_cos();
            turned[re] = head[re] * cosine - head[im] * sine;
            turned[im] = head[re] * sine + head[im] * cosine;
        }
        turned
    }

    /// Runs each step, and holds what it stored and what it gave to the textbook. Without an
    /// executor it runs the reference.
    fn check(&self, executor: Option<&Executor>) {
        let (sequences, size) = (self.steps[0].len(), self.head_size);
        let total = |sequence: usize| self.steps.iter().map(|step| step[sequence]).sum::<usize>();
        let capacity = (0..sequences).map(total).max().unwrap();
        let [keys, values] = self.schemes.map(|name| name.parse().unwrap());
        let shape = [sequences, self.key_heads, capacity, size];
        let layout = KvLayout::new([&keys, &values], shape).unwrap();
        let table = self.rotary.map(|rotary| {
            Input::new(rotary.table(&self.frequencies(), capacity), &[capacity, 2, rotary.dims])
        });
        // As a cache that held other tokens, so that each code must be overwritten.
        let mut cache = layout.layouts().each_ref().map(|layout| {
            let old = testing::random(9, layout.shape().iter().product());
            reference::quantize(&old, layout, None).unwrap()
        });
        let mut lengths = vec![0; sequences];
        for (seed, counts) in self.steps.iter().enumerate() {
            let tokens = *counts.iter().max().unwrap();
            let shape = [sequences, tokens, (self.query_heads + 2 * self.key_heads) * size];
            let projected = Input::random(seed as u64, &shape).held_as(self.dtype, self.storage);
            let mut layer = AttentionLayer::new(&layout, &shape).unwrap();
            // Large enough that a few keys stand out.
            layer.scale = 3.0 / (size as f32).sqrt();
            layer.window = self.window.unwrap_or(capacity);
            layer.rotary = self.rotary;
            let positions = lengths.iter().zip(counts).flat_map(|(&length, &count)| {
                (0..tokens)
                    .map(move |token| if token < count { (length + token) as i32 } else { -1 })
            });
            let positions: Vec<_> = positions.collect();
            lengths.iter_mut().zip(counts).for_each(|(length, count)| *length += count);

            let before = cache.each_ref().map(reference::dequantize);
            let output = run(executor, &layer, &projected, &positions, table.as_ref(), &mut cache);
            let after = cache.each_ref().map(reference::dequantize);
            self.check_stored(&layer, &projected, &positions, before, &after);
            self.check_output(&layer, &projected, &positions, &after, &output);
        }
    }

    fn head(&self, projected: &Input, token: usize, head: usize) -> Vec<f64> {
        let start = token * projected.shape[2] + head * self.head_size;
        projected.values[start..][..self.head_size].iter().map(|&x| x.into()).collect()
    }

    /// New heads are as near as quantizing them alone gives, and all others are untouched.
    fn check_stored(
        &self,
        layer: &AttentionLayer,
        projected: &Input,
        positions: &[i32],
        mut before: [Vec<f32>; 2],
        after: &[Vec<f32>; 2],
    ) {
        let size = self.head_size;
        for (token, &position) in positions.iter().enumerate() {
            let Ok(position) = usize::try_from(position) else { continue };
            for (part, head) in
                (0..2).flat_map(|part| (0..self.key_heads).map(move |head| (part, head)))
            {
                let given =
                    self.head(projected, token, self.query_heads + part * self.key_heads + head);
                let given = if part == 0 { self.turned(&given, position) } else { given };
                let exact = hadamard(&given, layer.cache.hadamard_sizes()[part]);
                let exact: Vec<_> = exact.into_iter().map(|x| x as f32).collect();
                let alone = crate::data::layout(self.schemes[part], &[size]);
                let rounded = reference::fake_quantize(&exact, &alone, None).unwrap();
                let start = layer.cache.slot(token / layer.tokens, head, position) * size;
                let stored = &after[part][start..][..size];
                let error = |values: &[f32]| {
                    values.iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum::<f32>()
                };
                // A last bit can move a scale or a tie, which changes codes but hardly the error.
                assert!(
                    error(stored) <= 1.5 * error(&rounded) + 1e-9,
                    "{self:?}: token {token} of part {part}"
                );
                before[part][start..][..size].copy_from_slice(stored);
            }
        }
        assert!(before == *after, "{self:?}: another token's place was written");
    }

    fn check_output(
        &self,
        layer: &AttentionLayer,
        projected: &Input,
        positions: &[i32],
        cache: &[Vec<f32>; 2],
        output: &[f32],
    ) {
        let (size, [key_size, value_size]) = (self.head_size, layer.cache.hadamard_sizes());
        let [keys, values] =
            cache.each_ref().map(|part| part.iter().map(|&x| x.into()).collect::<Vec<f64>>());
        assert_eq!(output.len(), positions.len() * self.query_heads * size);
        for (index, actual) in output.chunks(size).enumerate() {
            let (token, head) = (index / self.query_heads, index % self.query_heads);
            let mut expected = vec![0.0; size];
            if let Ok(position) = usize::try_from(positions[token]) {
                let query =
                    hadamard(&self.turned(&self.head(projected, token, head), position), key_size);
                let shared = head / (self.query_heads / self.key_heads);
                let mut total = 0.0;
                for seen in (0..=position).rev().take(layer.window) {
                    let start = layer.cache.slot(token / layer.tokens, shared, seen) * size;
                    let weight = (f64::from(layer.scale) * dot(&query, &keys[start..])).exp();
                    expected
                        .iter_mut()
                        .zip(&values[start..])
                        .for_each(|(sum, value)| *sum += weight * value);
                    total += weight;
                }
                expected = hadamard(&expected, value_size).iter().map(|sum| sum / total).collect();
            }
            let rounding = match self.dtype {
                FloatKind::BF16 => 2f64.powi(-8),
                FloatKind::F16 => 2f64.powi(-11),
                _ => 0.0,
            };
            for (&actual, expected) in actual.iter().zip(expected) {
                let is_close =
                    (f64::from(actual) - expected).abs() <= 2e-5 + rounding * expected.abs();
                assert!(
                    is_close,
                    "{self:?}: token {token}, head {head}: {actual}, expected {expected}"
                );
            }
        }
    }
}

fn run(
    executor: Option<&Executor>,
    layer: &AttentionLayer,
    projected: &Input,
    positions: &[i32],
    table: Option<&Input>,
    cache: &mut [Packed; 2],
) -> Vec<f32> {
    if let Some(Executor::Device(client)) = executor {
        let words = device::upload_words(client, bytemuck::cast_slice(positions));
        let input = AttentionInput {
            projected: upload(client, projected),
            positions: TensorHandle::new_contiguous([positions.len()], words, IntKind::I32.into()),
            rotary_table: table.map(|table| upload(client, table)),
        };
        let held = cache.each_ref().map(|packed| device::upload(client, packed).unwrap());
        let output = read(client, &device::attend(client, layer, &input, &held).unwrap());
        *cache = held.map(|packed| device::download(client, &packed).unwrap());
        return output;
    }
    let rotary_table = table.map(|table| &table.values[..]);
    let input = AttentionInput { projected: &projected.values[..], positions, rotary_table };
    let mut parts = cache.clone().map(|packed| (packed.layout().clone(), packed.into_words()));
    let mut borrowed = parts.each_mut().map(|(layout, (codes, params))| {
        Packed::from_words(layout.clone(), &mut codes[..], &mut params[..]).unwrap()
    });
    let output = match executor {
        Some(Executor::Host(host)) => host.attend(layer, &input, &mut borrowed),
        _ => reference::attend(layer, &input, &mut borrowed),
    };
    *cache =
        parts.map(|(layout, (codes, params))| Packed::from_words(layout, codes, params).unwrap());
    output.unwrap()
}

fn check_all(backend: Backend, cases: impl IntoIterator<Item = Case>) {
    let executors = backend.executors();
    for case in cases {
        if backend == Backend::Host {
            case.check(None);
        }
        for executor in executors.iter().filter(|executor| executor.dtypes().contains(&case.dtype))
        {
            case.check(Some(executor));
        }
    }
}

#[apply(sweeps)]
fn a_cache_takes_each_kind_of_scheme(backend: Backend, stride: usize) {
    let schemes = [
        ["q5_0", "int3-g32"],
        ["bf16", "q8_0"],
        ["q4_1", "mxfp4"],
        ["int8-g64-f32", "int2-g8"],
        ["mxfp8", "int16-g32"],
        ["uint4-g16", "nf4-g64"],
        ["uint6-g32", "uint4-g64-offset"],
    ];
    let case = |schemes| Case { schemes, steps: vec![vec![9], vec![9]], ..usual() };
    check_all(backend, sample(schemes, stride).map(case));
}

#[apply(sweeps)]
fn attention_takes_each_kind_of_head(backend: Backend, stride: usize) {
    let rotary = |dims, pairs| Some(RotaryShape { dims, pairs });
    let cases = [
        Case {
            head_size: 24,
            schemes: ["int8-g8"; 2],
            rotary: rotary(8, RotaryPairs::Adjacent),
            ..usual()
        },
        Case {
            head_size: 128,
            query_heads: 8,
            schemes: ["q8_0"; 2],
            dtype: FloatKind::BF16,
            ..usual()
        },
        Case {
            head_size: 96,
            query_heads: 2,
            schemes: ["q4_0"; 2],
            storage: Storage::Sliced,
            ..usual()
        },
        Case { head_size: 256, query_heads: 7, key_heads: 1, schemes: ["int4-g128"; 2], ..usual() },
        Case {
            head_size: 80,
            rotary: rotary(32, RotaryPairs::Halves),
            dtype: FloatKind::F16,
            ..usual()
        },
        Case { head_size: 8, rotary: None, storage: Storage::Transposed, ..usual() },
    ];
    check_all(backend, sample(cases, stride));
}

#[apply(backends)]
fn sequences_of_unequal_lengths_come_in_chunks_under_a_window(backend: Backend) {
    let steps = vec![vec![5, 17, 0], vec![17, 3, 1], vec![1, 0, 1], vec![1, 1, 1]];
    let case = |window| Case { schemes: ["q8_0", "q4_0"], window, steps: steps.clone(), ..usual() };
    check_all(backend, [None, Some(7), Some(1)].map(case));
}

/// A GPU gives a long prompt's queries a team each, and divides a long context among cubes.
#[apply(backends)]
fn a_long_prompt_is_followed_by_single_tokens(backend: Backend) {
    let steps = vec![vec![600, 2], vec![1, 1], vec![0, 1]];
    let case = |window| Case {
        head_size: 32,
        key_heads: 1,
        query_heads: 3,
        rotary: None,
        window,
        steps: steps.clone(),
        ..usual()
    };
    check_all(backend, [None, Some(550)].map(case));
}

/// Token 1's query head 0, its key head 1 or its value head 0 gets one bad value.
#[apply(backends)]
fn what_a_cache_cannot_hold_gives_nan(backend: Backend) {
    let (size, query_heads) = (32, 4);
    let executors = backend.executors();
    let with_reference =
        executors.iter().map(Some).chain((backend == Backend::Host).then_some(None));
    for (executor, tokens) in with_reference.flat_map(|executor| [(executor, 2), (executor, 9)]) {
        for (scheme, head, value, spoiled) in [
            ("f16", 0, f32::INFINITY, 0..1),
            ("f16", 5, f32::NAN, 2..4),
            ("f16", 6, 7e4, 0..2),
            ("f16", 6, 6e4, 0..0),
            ("q8_0", 5, 1e9, 2..4),
            ("q8_0", 6, f32::NEG_INFINITY, 0..2),
        ] {
            let layout =
                KvLayout::new([&scheme.parse().unwrap(); 2], [1, 2, tokens, size]).unwrap();
            let mut projected = Input::random(1, &[1, tokens, 8 * size]);
            projected.values[(8 + head) * size + 3] = value;
            let layer = AttentionLayer::new(&layout, &projected.shape).unwrap();
            let mut cache = layout.layouts().each_ref().map(|layout| {
                reference::quantize(&vec![0.0; layout.shape().iter().product()], layout, None)
                    .unwrap()
            });
            let positions = Vec::from_iter(0..tokens as i32);
            let output = run(executor, &layer, &projected, &positions, None, &mut cache);
            for (at, output) in output.iter().enumerate() {
                let (token, query) = (at / size / query_heads, at / size % query_heads);
                let is_spoiled = token == 1 && spoiled.contains(&query);
                assert_eq!(output.is_nan(), is_spoiled, "{scheme}, {value} in head {head}: {at}");
            }
        }
    }
}

#[test]
fn a_cache_names_what_it_cannot_hold() {
    let layout = |name: &str, shape| KvLayout::new([&name.parse().unwrap(); 2], shape);
    for name in
        ["int8", "int8-channel", "int4-g128", "int4-g4", "q4_k", "iq4_nl", "nvfp4", "binary-g32"]
    {
        let error = layout(name, [1, 2, 16, 64]).unwrap_err();
        assert!(matches!(error, Error::Scheme { .. }), "{name}: {error}");
    }
    for shape in [[0, 2, 16, 64], [1, 2, 0, 64], [1, 2, 16, 60], [1, 2, 16, 512]] {
        assert!(matches!(layout("f16", shape), Err(Error::Shape { tensor: "cache", .. })));
    }
    assert!(matches!(layout("f16", [1, 2, usize::MAX, 64]), Err(Error::TooLarge { .. })));
}
