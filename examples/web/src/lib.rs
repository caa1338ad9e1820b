//! The WebAssembly module behind `page/`: it loads a language model from a file, and chats with it.

mod blob_reader;

use std::{collections::BTreeMap, ops::ControlFlow};

use burn::tensor::Device;
use burn_cubequant::{
    BackendKind, Checkpoint,
    llm::{CacheSchemes, Chat, Decoder, Generator, Pretrained, Sampler, Sampling},
};
use js_sys::{Function, Promise};
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;
use web_sys::Blob;

use self::blob_reader::BlobReader;

/// The cache is reserved for this many tokens.
const CONTEXT: usize = 2048;

#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(js_name = onPanic)]
    fn on_panic(message: &str);
}

/// A loaded model, with its conversation.
#[wasm_bindgen(getter_with_clone)]
pub struct Model {
    /// `wgpu` or `flex`.
    #[wasm_bindgen(readonly)]
    pub backend: String,
    /// Its architecture and its main format.
    #[wasm_bindgen(readonly)]
    pub description: String,
    chat: Chat,
    device: Device,
    has_template: bool,
}

/// What the model said.
#[wasm_bindgen(getter_with_clone)]
pub struct Reply {
    /// Their ids.
    pub tokens: Vec<u32>,
    /// Why it ended.
    pub ending: String,
    /// How many old messages were dropped to make room.
    pub forgotten: usize,
}

#[wasm_bindgen]
impl Model {
    /// `backend` is `best`, `wgpu` or `flex`. `on_progress` gets the count of bytes read.
    ///
    /// # Errors
    ///
    /// A message for the user, if there is no such backend or the file is no model.
    pub async fn load(
        file: Blob,
        backend: &str,
        greedy: bool,
        on_progress: Function,
    ) -> Result<Self, JsError> {
        std::panic::set_hook(Box::new(|panic| on_panic(&panic.to_string())));
        let file = Checkpoint::from_reader(BlobReader::new(file, on_progress))?;
        if ["general.architecture", "config.json"].iter().all(|key| file.metadata(key).is_none()) {
            let message =
                "It has weights alone. Make a whole model by `cubequant quantize FOLDER`.";
            return Err(JsError::new(message));
        }
        let model = Pretrained::new(file)?;
        let (tokenizer, usual) = (model.tokenizer()?, model.sampling()?);
        let sampling = if greedy { Sampling { temperature: 0.0, ..usual } } else { usual };
        let sampler = Sampler::new(sampling, js_sys::Math::random().to_bits())?;

        let backend = match backend {
            "best" => BackendKind::best_async().await,
            name => name.parse()?,
        };
        let advice = |error| JsError::new(&format!("Choose Flex (CPU) as the backend.\n{error}"));
        let device = backend.device_async().await.map_err(advice)?;
        let decoder = Decoder::new(model.load(model.config().max_context.min(CONTEXT), &device)?)?;
        let generator = Generator::new(decoder, &CacheSchemes::default())?;
        Ok(Self {
            backend: backend.to_string(),
            description: describe(&model),
            has_template: tokenizer.has_template(),
            chat: Chat::new(generator, tokenizer, sampler),
            device,
        })
    }

    /// What the GPU's allocator holds.
    #[wasm_bindgen(js_name = deviceBytes)]
    pub fn device_bytes(&self) -> Option<f64> {
        self.device.memory_pool_usage().map(|usage| usage.bytes_reserved as f64)
    }

    /// Answers in up to `limit` tokens, or continues the text if the model has no chat template.
    /// `on_text` gets each piece, and resolves to whether the reply should go on.
    ///
    /// # Errors
    ///
    /// A message for the user, as for a text that fills the context.
    pub async fn reply(
        &mut self,
        message: &str,
        limit: usize,
        on_text: &Function,
    ) -> Result<Reply, JsError> {
        let on_text = async |text: &str| {
            let answer = on_text.call1(&JsValue::NULL, &text.into()).unwrap_or_default();
            match JsFuture::from(Promise::resolve(&answer)).await {
                Ok(goes_on) if goes_on.is_truthy() => ControlFlow::Continue(()),
                _ => ControlFlow::Break(()),
            }
        };
        let reply = match self.has_template {
            true => self.chat.reply_async(message, limit, on_text).await?,
            false => self.chat.complete_async(message, limit, on_text).await?,
        };
        Ok(Reply {
            tokens: reply.tokens,
            ending: format!("{:?}", reply.ending),
            forgotten: reply.forgotten,
        })
    }

    /// Starts a new conversation.
    pub fn forget(&mut self) {
        self.chat.messages.clear();
    }
}

fn describe(model: &Pretrained) -> String {
    let mut weights = BTreeMap::<String, u64>::new();
    for tensor in model.weights().tensors() {
        *weights.entry(tensor.encoding).or_default() +=
            tensor.shape.iter().product::<usize>() as u64;
    }
    let most = weights.iter().max_by_key(|(_, count)| **count).map_or("", |(name, _)| name);
    let config = model.config();
    format!("{}, {} blocks, mostly {most}", config.architecture.name, config.blocks)
}
