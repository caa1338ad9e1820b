//! Loads DistilBERT into Burn's stock `TransformerEncoder`, and compares the ways to quantize it.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::{Context, Result, anyhow, ensure};
use burn::{
    module::Param,
    nn::{
        Embedding, EmbeddingConfig, Initializer, LayerNorm, LayerNormConfig, Linear, LinearConfig,
        transformer::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput},
    },
    prelude::*,
    tensor::activation::{gelu, log_softmax},
};
use burn_cubequant::{BackendKind, Budget, Checkpoint, Error, NameMap, prelude::*};
use clap::Parser;
use example_support::method::Method;
use tokenizers::Tokenizer;

const MODEL: &str = "distilbert/distilbert-base-uncased";
const WIDTH: usize = 768;
const VOCABULARY: usize = 30_522;
const EPSILON: f64 = 1e-12;
/// The ids of `[CLS]`, `[SEP]` and `[MASK]`.
const SPECIAL: [u32; 3] = [101, 102, 103];
const WINDOW: usize = 128;
const WINDOWS: usize = 64;
/// One token in this many is masked, and scored.
const MASKED: usize = 7;

/// Prints a line of JSON for each method and each text, with the figures for its masked tokens.
#[derive(Parser)]
struct Options {
    /// The text to calibrate on.
    calibration: PathBuf,
    /// The texts to evaluate on.
    #[arg(required = true)]
    texts: Vec<PathBuf>,
    /// The scheme of the encoder's linear layers.
    #[arg(long, default_value = "uint3-g64")]
    scheme: Scheme,
    /// Choose each weight's scheme instead, for this many bits a weight.
    #[arg(long, value_name = "BITS")]
    budget: Option<f64>,
    /// The methods to compare.
    #[arg(long, value_delimiter = ',', default_value = "rtn,gptq")]
    method: Vec<Method>,
    /// flex, wgpu, cuda or cpu [default: a real GPU if there is one, else flex].
    #[arg(long)]
    backend: Option<BackendKind>,
}

#[derive(Module, Debug)]
struct Bert {
    words: Embedding,
    places: Embedding,
    norm: LayerNorm,
    encoder: TransformerEncoder,
    head: Linear,
    head_norm: LayerNorm,
    head_bias: Param<Tensor<1>>,
}

impl Bert {
    fn load(folder: &Path, device: &Device) -> Result<Self> {
        let norm = || LayerNormConfig::new(WIDTH).with_epsilon(EPSILON).init(device);
        let encoder = TransformerEncoderConfig::new(WIDTH, 4 * WIDTH, 12, 6);
        let model = Self {
            words: EmbeddingConfig::new(VOCABULARY, WIDTH).init(device),
            places: EmbeddingConfig::new(512, WIDTH).init(device),
            norm: norm(),
            encoder: encoder.with_layer_norm_eps(EPSILON).init(device),
            head: LinearConfig::new(WIDTH, WIDTH).init(device),
            head_norm: norm(),
            head_bias: Initializer::Zeros.init([VOCABULARY], device),
        };
        let renames = [
            ("words", "distilbert.embeddings.word_embeddings"),
            ("places", "distilbert.embeddings.position_embeddings"),
            ("norm", "distilbert.embeddings.LayerNorm"),
            ("encoder.layers", "distilbert.transformer.layer"),
            ("mha.query", "attention.q_lin"),
            ("mha.key", "attention.k_lin"),
            ("mha.value", "attention.v_lin"),
            ("mha.output", "attention.out_lin"),
            ("pwff.linear_inner", "ffn.lin1"),
            ("pwff.linear_outer", "ffn.lin2"),
            ("norm_1", "sa_layer_norm"),
            ("norm_2", "output_layer_norm"),
            ("head", "vocab_transform"),
            ("head_norm", "vocab_layer_norm"),
            ("head_bias", "vocab_projector.bias"),
        ];
        let names = NameMap::new().renames(&renames);
        Ok(Checkpoint::open(folder)?.load(model, &names.allow_unused()).map_err(Error::from)?)
    }

    /// A row for each token.
    fn logits(&self, ids: Tensor<2, Int>) -> Tensor<2> {
        let places = Tensor::<1, Int>::arange(0..WINDOW as i64, &ids.device()).unsqueeze();
        let input = self.norm.forward(self.words.forward(ids) + self.places.forward(places));
        let hidden = self.encoder.forward(TransformerEncoderInput::new(input)).squeeze_dim::<2>(0);
        let hidden = self.head_norm.forward(gelu(self.head.forward(hidden)));
        self.words.qlogits(hidden) + self.head_bias.val().unsqueeze()
    }
}

struct Window {
    /// The tokens, some of them replaced by `[MASK]`.
    ids: Tensor<2, Int>,
    /// The tokens that were replaced.
    hidden: Tensor<2, Int>,
}

fn masked_places() -> Vec<i32> {
    (MASKED / 2..WINDOW - 1).step_by(MASKED).map(|at| at as i32).collect()
}

fn windows(path: &Path, tokenizer: &Tokenizer, device: &Device) -> Result<Vec<Window>> {
    let text = fs::read_to_string(path).with_context(|| path.display().to_string())?;
    let tokens = tokenizer.encode_fast(text, false).map_err(|error| anyhow!(error))?;
    ensure!(
        tokens.len() >= WINDOW,
        "{}: expected {WINDOW} tokens, got {}",
        path.display(),
        tokens.len()
    );
    let window = |tokens: &[u32]| {
        let mut ids = [&SPECIAL[..1], tokens, &SPECIAL[1..2]].concat();
        let hide = |at: i32| std::mem::replace(&mut ids[at as usize], SPECIAL[2]);
        let hidden = Vec::from_iter(masked_places().into_iter().map(hide));
        let [ids, hidden] = [ids, hidden].map(|ids| Tensor::<1, Int>::from_data(&ids[..], device));
        Window { ids: ids.unsqueeze(), hidden: hidden.unsqueeze_dim(1) }
    };
    Ok(tokens.get_ids().chunks_exact(WINDOW - 2).take(WINDOWS).map(window).collect())
}

/// The log-probabilities for each masked token.
fn predictions(model: &Bert, windows: &[Window]) -> Tensor<2> {
    let places = Tensor::from_data(&masked_places()[..], &windows[0].ids.device());
    let logits =
        windows.iter().map(|window| model.logits(window.ids.clone()).select(0, places.clone()));
    log_softmax(Tensor::cat(logits.collect(), 0), 1)
}

fn main() -> Result<()> {
    let options = Options::parse();
    let device = options.backend.unwrap_or_else(BackendKind::best).device()?;
    let folder = cubequant_hub::find(MODEL.as_ref(), &["tokenizer.json"])?;
    let tokenizer =
        Tokenizer::from_file(folder.join("tokenizer.json")).map_err(|error| anyhow!(error))?;
    let float = Bert::load(&folder, &device)?;
    let batches =
        windows(&options.calibration, &tokenizer, &device)?.into_iter().map(|window| window.ids);
    let calibration = Calibration::new(batches, Bert::logits);
    let texts = options.texts.iter().map(|path| {
        windows(path, &tokenizer, &device)
            .map(|windows| (path, predictions(&float, &windows), windows))
    });
    let texts = texts.collect::<Result<Vec<_>>>()?;

    for method in options.method {
        let start = Instant::now();
        let mut recipe = method.added_to(Recipe::none().with("encoder", options.scheme.clone()));
        if let Some(bits) = options.budget {
            recipe = Budget::bits(bits).recipe(&float, &recipe, Some(&calibration))?;
        }
        let (model, report) =
            float.clone().quantize_calibrated(&recipe, &calibration).map_err(Error::from)?;
        let seconds = start.elapsed().as_secs_f64();
        for (path, expected, windows) in &texts {
            let hidden =
                Tensor::cat(windows.iter().map(|window| window.hidden.clone()).collect(), 0);
            let actual = predictions(&model, windows);
            let [float_loss, loss] =
                [expected, &actual].map(|scores| -scores.clone().gather(1, hidden.clone()));
            let kl = ((expected.clone() - actual) * expected.clone().exp()).sum_dim(1);
            let means =
                Tensor::cat(vec![float_loss, loss, kl], 1).mean_dim(0).try_into_vec_as::<f64>()?;
            let figures = serde_json::json!({
                "method": format!("{method:?}").to_lowercase(),
                "text": path.file_name().unwrap_or_default().to_string_lossy(),
                "bits_per_weight": report.bits_per_weight(),
                "seconds": seconds,
                "float_perplexity": means[0].exp(),
                "perplexity": means[1].exp(),
                "kl": means[2],
            });
            println!("{figures}");
        }
    }
    Ok(())
}
