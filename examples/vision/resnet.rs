//! ResNet-18 in stock layers, with each batch norm folded into its convolution.

use anyhow::Result;
use burn::{
    nn::{
        BatchNormConfig, Linear, LinearConfig, PaddingConfig2d,
        conv::{Conv2d, Conv2dConfig},
        pool::{MaxPool2d, MaxPool2dConfig},
    },
    prelude::*,
    tensor::activation::relu,
};
use burn_cubequant::{Checkpoint, NameMap, prelude::*};

#[derive(Module, Debug)]
struct Block {
    conv1: Conv2d,
    conv2: Conv2d,
    downsample: Option<Conv2d>,
}

#[derive(Module, Debug)]
pub struct ResNet {
    conv1: Conv2d,
    pool: MaxPool2d,
    blocks: Vec<Block>,
    fc: Linear,
}

struct Weights<'a> {
    file: &'a Checkpoint,
    device: &'a Device,
}

impl Weights<'_> {
    /// Fills one layer from the tensors under `name`.
    fn load<M: Module>(&self, layer: M, name: &str) -> burn_cubequant::Result<M> {
        Ok(self.file.load(layer, &NameMap::new().rename("", name).allow_unused())?)
    }
}

/// `names` are those of the convolution and of its batch norm.
fn conv(
    weights: &Weights<'_>,
    names: [&str; 2],
    [inputs, outputs]: [usize; 2],
    kernel_size: usize,
    stride: usize,
) -> Result<Conv2d> {
    let (device, edge) = (weights.device, kernel_size / 2);
    let config = Conv2dConfig::new([inputs, outputs], [kernel_size; 2])
        .with_stride([stride; 2])
        .with_bias(false);
    let conv = config.with_padding(PaddingConfig2d::Explicit(edge, edge, edge, edge)).init(device);
    let norm = weights.load(BatchNormConfig::new(outputs).init(device), names[1])?;
    Ok(weights.load(conv, names[0])?.fold_batch_norm(&norm)?)
}

impl Block {
    fn new(weights: &Weights<'_>, index: usize) -> Result<Self> {
        let (outputs, stride) =
            (64 << (index / 2), if index > 0 && index.is_multiple_of(2) { 2 } else { 1 });
        let layer = |names: [&str; 2], inputs, kernel_size, stride| {
            let names = names.map(|name| format!("layer{}.{}.{name}", index / 2 + 1, index % 2));
            conv(weights, [&names[0], &names[1]], [inputs, outputs], kernel_size, stride)
        };
        Ok(Self {
            conv1: layer(["conv1", "bn1"], outputs / stride, 3, stride)?,
            conv2: layer(["conv2", "bn2"], outputs, 3, 1)?,
            downsample: (stride > 1)
                .then(|| layer(["downsample.0", "downsample.1"], outputs / 2, 1, 2))
                .transpose()?,
        })
    }

    fn forward(&self, input: Tensor<4>) -> Tensor<4> {
        let output = self.conv2.qforward(relu(self.conv1.qforward(input.clone())));
        relu(output + self.downsample.iter().fold(input, |input, conv| conv.qforward(input)))
    }
}

impl ResNet {
    pub fn load(file: &Checkpoint, device: &Device) -> Result<Self> {
        let weights = &Weights { file, device };
        Ok(Self {
            conv1: conv(weights, ["conv1", "bn1"], [3, 64], 7, 2)?,
            pool: MaxPool2dConfig::new([3, 3])
                .with_strides([2, 2])
                .with_padding(PaddingConfig2d::Explicit(1, 1, 1, 1))
                .init(),
            blocks: (0..8).map(|index| Block::new(weights, index)).collect::<Result<_>>()?,
            fc: weights.load(LinearConfig::new(512, 1000).init(device), "fc")?,
        })
    }

    pub fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        let features = self.pool.forward(relu(self.conv1.qforward(images)));
        let features = self.blocks.iter().fold(features, |features, block| block.forward(features));
        self.fc.qforward(features.flatten::<3>(2, 3).mean_dim(2).squeeze_dim::<2>(2))
    }
}
