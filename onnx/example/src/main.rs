//! Compares sentences with all-MiniLM-L6-v2: in floats, quantized here, and from an int8 ONNX file.

use burn::{prelude::*, tensor::DType};
use burn_cubequant::prelude::*;
use tokenizers::Tokenizer;

mod floats {
    #![allow(dead_code, clippy::all)]
    include!(concat!(env!("OUT_DIR"), "/model.rs"));
}

mod int8 {
    #![allow(dead_code, clippy::all)]
    include!(concat!(env!("OUT_DIR"), "/model_quantized.rs"));
}

const SENTENCES: [&str; 3] =
    ["A cat sleeps on the sofa.", "The kitten is napping.", "Interest rates rose again."];

type Ids = Tensor<2, Int>;

/// Prints how alike the first sentence is to each of the others.
fn compare(label: &str, sentences: &[Ids], forward: impl Fn(Ids, Ids, Ids) -> Tensor<3>) {
    let embed = |ids: &Ids| {
        let mean = forward(ids.clone(), ids.ones_like(), ids.zeros_like()).mean_dim(1);
        mean.clone() / mean.square().sum_dim(2).sqrt()
    };
    let first = embed(&sentences[0]);
    let cosine = |other| (first.clone() * embed(other)).sum().into_scalar::<f32>();
    println!("{label:>16}: {:.3?}", Vec::from_iter(sentences[1..].iter().map(cosine)));
}

fn main() -> Result<(), tokenizers::Error> {
    let device = Device::flex();
    let mut tokenizer = Tokenizer::from_file(concat!(env!("MINILM"), "/tokenizer.json"))?;
    tokenizer.with_padding(None);
    let mut sentences = Vec::new();
    for sentence in SENTENCES {
        let tokens = tokenizer.encode(sentence, true)?;
        sentences
            .push(Tensor::<1, Int>::from_data(tokens.get_ids(), (&device, DType::I64)).unsqueeze());
    }
    println!("The cosine of {:?} with {:?}", SENTENCES[0], &SENTENCES[1..]);

    let model = floats::Model::from_file(floats::WEIGHTS, &device)?;
    compare("floats", &sentences, |ids, mask, types| model.forward(ids, mask, types));

    let (model, report) =
        model.quantize(&Recipe::new("uint4-g32".parse()?)).map_err(|rejected| rejected.error)?;
    let label = format!("{:.1} bits", report.bits_per_weight());
    compare(&label, &sentences, |ids, mask, types| model.forward(ids, mask, types));

    let model = int8::Model::from_file(int8::WEIGHTS, &device)?;
    compare("the int8 file", &sentences, |ids, mask, types| model.forward(ids, mask, types));
    Ok(())
}
