//! Compiles the CUDA kernels to PTX without a GPU, for an A100 (`sm_80`) and an H100 (`sm_90`).
//!
//! CubeCL's own CUDA runtime runs on the stand-in driver of `driver.c`, so these tests need a
//! process of their own. If `CUBEQUANT_PTX` names a folder, they write each case's launches there:
//! two such folders show whether a change has touched the kernels.
#![cfg(all(feature = "cuda", target_os = "linux"))]

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    ffi::CString,
    fs,
    path::{Path, PathBuf},
    process::{self, Command},
    sync::{LazyLock, Mutex, PoisonError},
};

use cubecl::{
    Device,
    client::Client,
    ir::{
        ElemType,
        FloatKind::{self, BF16, F16, F32},
        IntKind,
    },
    server::Handle,
    std::tensor::TensorHandle,
};
use cubequant::{
    Activation, AttentionInput, AttentionLayer, ExpertsLayer, Fused, KvLayout, Layout, Packed,
    RotaryPairs, Scheme, W8A8Layer, Window, device,
};
use llvm_sys::{
    bit_writer::LLVMWriteBitcodeToFile,
    core::{LLVMContextCreate, LLVMContextDispose, LLVMModuleCreateWithNameInContext},
};
use rstest::rstest;

const MMA: &str = "mma.sync.aligned";
const WGMMA: &str = "wgmma.mma_async";
const SHUFFLE: &str = "shfl.sync.bfly";
const VECTOR_STORE: &str = "st.global.v";

fn c_path(path: &Path) -> CString {
    CString::new(path.to_str().unwrap()).unwrap()
}

/// Builds and loads the driver, and gives the file in which it records launches.
fn load_driver(folder: &Path) -> PathBuf {
    let (library, launches) = (folder.join("libcuda.so"), folder.join("launches"));
    let built = Command::new("cc")
        .args(["-shared", "-fPIC", "-Wl,-soname,libcuda.so"])
        .arg(format!("-DLAUNCHES=\"{}\"", launches.display()))
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/ptx/driver.c"))
        .arg("-o")
        .arg(&library)
        .status();
    assert!(built.expect("the tests need a C compiler").success());
    // Once it is loaded, CubeCL gets it by its name, even where the real driver is installed.
    // SAFETY: the library runs nothing as it loads.
    assert!(!unsafe { libc::dlopen(c_path(&library).as_ptr(), libc::RTLD_NOW) }.is_null());
    launches
}

/// `exp` comes from the CUDA toolkit's libdevice. With an empty one, it stays a call in the PTX.
fn use_empty_libdevice(toolkit: &Path) {
    let folder = toolkit.join("nvvm/libdevice");
    fs::create_dir_all(&folder).unwrap();
    let file = c_path(&folder.join("libdevice.10.bc"));
    // SAFETY: the module is used only while its context lives.
    unsafe {
        let context = LLVMContextCreate();
        let module = LLVMModuleCreateWithNameInContext(c"empty".as_ptr(), context);
        assert_eq!(LLVMWriteBitcodeToFile(module, file.as_ptr()), 0);
        LLVMContextDispose(context);
    }
    // SAFETY: the other tests wait for this one, and CubeCL has started no thread yet.
    unsafe { env::set_var("CUDA_PATH", toolkit) };
}

/// The PTX of every kernel that `work` launches. `work` returns the buffer that is written last.
fn compile(sm: u32, case: &str, work: impl FnOnce(&Client) -> Handle) -> String {
    static LAUNCHES: LazyLock<Mutex<PathBuf>> = LazyLock::new(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("cuda-{}", process::id()));
        use_empty_libdevice(&folder);
        // SAFETY: the other tests wait for this one. The stand-in driver has no time to measure.
        unsafe { env::set_var("CUBEQUANT_MATMUL", "untuned") };
        Mutex::new(load_driver(&folder))
    });
    let launches = LAUNCHES.lock().unwrap_or_else(PoisonError::into_inner);
    fs::write(&*launches, "").unwrap();
    let client = Device::cuda(usize::from(sm == 90)).unwrap().client();
    let output = work(&client);
    // A kernel that does not compile leaves its error in its outputs.
    client.check([&output]).unwrap_or_else(|error| panic!("{case}: {error}"));

    let ptx = fs::read_to_string(&*launches).unwrap();
    if let Some(folder) = env::var_os("CUBEQUANT_PTX").map(PathBuf::from) {
        fs::create_dir_all(&folder).unwrap();
        let text: String = ptx.split_inclusive("// Launch").map(without_name).collect();
        fs::write(folder.join(format!("{case}.sm_{sm}.ptx")), text).unwrap();
    }
    assert_has(&ptx, &format!(".target sm_{sm}"));
    ptx.split("// Launch").for_each(|launch| assert_has_its_own_name(launch, sm));
    ptx
}

/// A kernel's name ends in the hash by which CubeCL's cache on disk finds it. Two kernels of one name
/// would run in each other's place.
fn assert_has_its_own_name(launch: &str, sm: u32) {
    static SEEN: Mutex<BTreeMap<(String, u32), String>> = Mutex::new(BTreeMap::new());
    let Some((name, code)) = name_and_code(launch) else { return };
    let mut seen = SEEN.lock().unwrap_or_else(PoisonError::into_inner);
    let first = seen.entry((name.into(), sm)).or_insert_with(|| code.into());
    assert!(first == code, "two different kernels are called {name}");
}

fn name_and_code(ptx: &str) -> Option<(&str, &str)> {
    ptx.split_once(".entry ")?.1.split_once('(')
}

/// So that renaming a kernel does not change its file.
fn without_name(ptx: &str) -> String {
    match name_and_code(ptx) {
        Some((name, _)) => ptx.replace(name, "kernel"),
        None => ptx.to_owned(),
    }
}

#[track_caller]
fn assert_has(ptx: &str, text: &str) {
    assert!(ptx.contains(text), "the PTX has no `{text}`; set CUBEQUANT_PTX to a folder to see it");
}

/// An H100 uses the tensor cores by this instruction alone, and an A100 by [`MMA`] in its place.
#[track_caller]
fn assert_tensor_cores(ptx: &str, sm: u32, on_h100: Option<&str>) {
    let expected = if sm == 90 { on_h100 } else { on_h100.and(Some(MMA)) };
    let found: Vec<&str> = [MMA, WGMMA].into_iter().filter(|&name| ptx.contains(name)).collect();
    assert_eq!(found, Vec::from_iter(expected));
}

fn layout(scheme: &str, shape: &[usize]) -> Layout {
    Layout::new(&scheme.parse().unwrap(), shape).unwrap()
}

fn tensor(client: &Client, shape: &[usize], dtype: impl Into<ElemType>) -> TensorHandle {
    let dtype: ElemType = dtype.into();
    let buffer = client.empty(shape.iter().product::<usize>() * dtype.size());
    TensorHandle::new_contiguous(shape.to_vec(), buffer, dtype)
}

fn packed(client: &Client, layout: &Layout) -> Packed<Handle> {
    let [codes, params] =
        [layout.code_words(), layout.param_words()].map(|words| client.empty(4 * words.max(1)));
    Packed::from_words(layout.clone(), codes, params).unwrap()
}

#[rstest]
#[case::groups("uint4-g32", BF16)]
#[case::one_scale("uint8", F32)]
#[case::two_levels("nvfp4", F16)]
#[case::searched("q4_k", F32)]
#[case::codebook("nf4-g64", F32)]
fn elementwise_kernels_store_vectors(
    #[case] scheme: &str,
    #[case] dtype: FloatKind,
    #[values(80, 90)] sm: u32,
) {
    let layout = &layout(scheme, &[512, 4096]);
    let quantize = compile(sm, &format!("quantize-{scheme}"), |client| {
        let input = tensor(client, layout.shape(), dtype);
        device::quantize(client, &input, layout, None).unwrap().into_words().0
    });
    assert_has(&quantize, "st.global");
    let dequantize = compile(sm, &format!("dequantize-{scheme}"), |client| {
        device::dequantize(client, &packed(client, layout), dtype.into()).unwrap().handle
    });
    assert_has(&dequantize, VECTOR_STORE);
}

#[rstest]
fn training_kernels_reduce_by_shuffles_and_count_by_atomics(#[values(80, 90)] sm: u32) {
    let layout = &layout("int8-channel", &[512, 4096]);
    let input = |client: &Client| tensor(client, layout.shape(), F32);
    let fake_quant = compile(sm, "fake-quant", |client| {
        device::fake_quantize(client, &input(client), layout, None).unwrap().handle
    });
    assert_has(&fake_quant, SHUFFLE);
    let gradients = compile(sm, "learned-gradients", |client| {
        let (input, (_, params)) = (&input(client), packed(client, layout).into_words());
        let [_, of_params] =
            device::learned_gradients(client, input, input, layout, &params, 0.5).unwrap();
        of_params.handle
    });
    assert_has(&gradients, SHUFFLE);
    let histogram = compile(sm, "histogram", |client| {
        device::histogram(client, &input(client), &tensor(client, &[2], F32)).unwrap().handle
    });
    assert_has(&histogram, "atom.");
}

#[rstest]
#[case::one_row("int4-g128", 1, BF16, Some(MMA))]
#[case::one_row_of_a_codebook("nf4-g64", 1, F16, Some(MMA))]
#[case::few_rows("q4_0", 16, F16, Some(MMA))]
#[case::batch("uint4-g32", 512, BF16, Some(WGMMA))]
#[case::batch_of_f16("int4-g128", 512, F16, Some(WGMMA))]
#[case::batch_of_f32("int4-g128", 512, F32, Some(WGMMA))]
#[case::batch_of_minifloats("nvfp4", 512, BF16, Some(WGMMA))]
#[case::too_wide("int16-g32", 1, F32, None)]
fn a_matmul_takes_the_tensor_cores_that_suit_it(
    #[case] scheme: &str,
    #[case] rows: usize,
    #[case] dtype: FloatKind,
    #[case] on_h100: Option<&str>,
    #[values(80, 90)] sm: u32,
) {
    let ptx = compile(sm, &format!("matmul-{scheme}-{rows}-{dtype:?}"), |client| {
        let weight = packed(client, &layout(scheme, &[4096, 4096]));
        device::matmul(client, &tensor(client, &[rows, 4096], dtype), &weight).unwrap().handle
    });
    assert_tensor_cores(&ptx, sm, on_h100);
}

#[rstest]
#[case("e4m3-channel", "int4-g128", "k32.f32.e4m3.e4m3")]
#[case("e4m3-channel", "e4m3-channel", "k32.f32.e4m3.e4m3")]
#[case("int8-channel", "uint4-g128", "k32.s32.s8.s8")]
#[case("int8-channel", "q4_0", "k16.f32.bf16.bf16")]
fn a_rounded_input_is_multiplied_in_bytes_if_a_block_fills_a_tile(
    #[case] inputs: Scheme,
    #[case] weights: &str,
    #[case] instruction: &str,
) {
    let ptx = compile(90, &format!("rounded-{inputs}-{weights}"), |client| {
        let input = tensor(client, &[1024, 4096], BF16);
        let weight = packed(client, &layout(weights, &[4096, 4096]));
        device::rounded_matmul(client, &input, Some(&inputs), &weight, &Fused::default())
            .unwrap()
            .handle
    });
    assert_has(&ptx, instruction);
}

#[rstest]
#[case::small_weight(1, 576, None)]
#[case::large_weight(16, 4096, Some(MMA))]
fn a_fused_matmul_has_its_activation(
    #[case] rows: usize,
    #[case] side: usize,
    #[case] on_h100: Option<&str>,
    #[values(80, 90)] sm: u32,
) {
    let ptx = compile(sm, &format!("fused-{rows}x{side}"), |client| {
        let floats = |shape: &[usize]| tensor(client, shape, BF16);
        let fused = Fused {
            norm: Some((floats(&[side]), 1e-5)),
            bias: Some(floats(&[2 * side])),
            activation: Some(Activation::Silu),
            is_gated: true,
            residual: Some(floats(&[rows, side])),
        };
        let weight = packed(client, &layout("q4_0", &[2 * side, side]));
        device::fused_matmul(client, &floats(&[rows, side]), &weight, &fused).unwrap().handle
    });
    assert_has(&ptx, "__nv_expf");
    assert_tensor_cores(&ptx, sm, on_h100);
}

#[rstest]
fn each_optional_operand_makes_another_kernel(#[values(1, 20, 64)] rows: usize) {
    let of_operands = |present: usize| {
        compile(90, &format!("operands-{rows}-{present}"), |client| {
            let floats = |shape: &[usize]| tensor(client, shape, F32);
            let optional = |bit: usize, shape| (present & bit != 0).then(|| floats(shape));
            let output = [rows, 64];
            let fused = Fused {
                norm: optional(1, &[64]).map(|gain| (gain, 1e-5)),
                bias: optional(2, &[64]),
                residual: optional(4, &output),
                ..Fused::default()
            };
            let weight = packed(client, &layout("q4_0", &[64, 64]));
            device::fused_matmul(client, &floats(&output), &weight, &fused).unwrap().handle
        })
    };
    assert_eq!(BTreeSet::from_iter((0..8).map(of_operands)).len(), 8);
}

#[rstest]
#[case::long_rows([512, 2048], [2048, 2048], None, Some(WGMMA))]
#[case::short_rows([512, 512], [2048, 512], None, Some(MMA))]
#[case::grouped_convolution([3, 6 * 31], [8, 3 * 4], Some(Window::new(31, 4)), None)]
fn w8a8_takes_the_tensor_cores_that_suit_it(
    #[case] input: [usize; 2],
    #[case] weight: [usize; 2],
    #[case] window: Option<Window>,
    #[case] on_h100: Option<&str>,
    #[values(80, 90)] sm: u32,
) {
    let ptx = compile(sm, &format!("w8a8-{}", weight[1]), |client| {
        let (input, weight) = (layout("uint8", &input), layout("int8-channel", &weight));
        let groups = if window.is_some() { 2 } else { 1 };
        let layer = W8A8Layer::convolution(&input, &weight, window.as_slice(), groups).unwrap();
        let operands = [&packed(client, &input), &packed(client, &weight)];
        device::w8a8(client, &layer, operands, None, F32.into()).unwrap().handle
    });
    assert_tensor_cores(&ptx, sm, on_h100);
}

/// One launch appends and one attends. A third merges where cubes divide a long context.
#[rstest]
#[case::short_context(1, 256, 2)]
#[case::long_context(1, 4096, 3)]
#[case::prompt(300, 4096, 2)]
fn attention_takes_few_launches(
    #[case] tokens: usize,
    #[case] capacity: usize,
    #[case] launches: usize,
    #[values(80, 90)] sm: u32,
) {
    let [keys, values] = ["q8_0", "q4_0"].map(|name| name.parse::<Scheme>().unwrap());
    let cache = KvLayout::new([&keys, &values], [1, 2, capacity, 128]).unwrap();
    let (projected, table) = ([1, tokens, (8 + 2 * 2) * 128], [capacity, 2, 128]);
    let layer = AttentionLayer::new(&cache, &projected).unwrap();
    let layer = layer.with_rotary(&table, RotaryPairs::Halves).unwrap();
    let ptx = compile(sm, &format!("attention-{tokens}-of-{capacity}"), |client| {
        let input = AttentionInput {
            projected: tensor(client, &projected, BF16),
            positions: tensor(client, &[tokens], IntKind::I32),
            rotary_table: Some(tensor(client, &table, F32)),
        };
        let cache = cache.layouts().each_ref().map(|layout| packed(client, layout));
        device::attend(client, &layer, &input, &cache).unwrap().handle
    });
    assert_has(&ptx, SHUFFLE);
    assert_eq!(ptx.matches(".entry ").count(), launches);
}

#[rstest]
#[case::one_token(1, MMA)]
#[case::prompt(512, WGMMA)]
fn experts_take_the_tensor_cores_too(
    #[case] tokens: usize,
    #[case] on_h100: &str,
    #[values(80, 90)] sm: u32,
) {
    let layout = &layout("q4_0", &[32 * 768, 2048]);
    let ptx = compile(sm, &format!("experts-{tokens}"), |client| {
        let (input, ids) =
            (tensor(client, &[tokens, 1, 2048], F32), tensor(client, &[tokens, 4], IntKind::I32));
        let layer = ExpertsLayer::new(layout, 32, input.shape(), ids.shape()).unwrap();
        device::matmul_experts(client, &layer, &input, &ids, &packed(client, layout))
            .unwrap()
            .handle
    });
    assert_tensor_cores(&ptx, sm, Some(on_h100));
}
