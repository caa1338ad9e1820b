//! From a WAV file to Whisper's log-mel spectrogram.

use std::f64::consts::TAU;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;

pub const BANDS: usize = 80;
/// Thirty seconds, which shorter speech is padded to and longer speech cut to.
pub const FRAMES: usize = 3000;
const RATE: u32 = 16_000;
const WINDOW: usize = 400;
const HOP: usize = 160;
const BINS: usize = WINDOW / 2 + 1;

fn chunk<'a>(wav: &'a [u8], id: &[u8]) -> Option<&'a [u8]> {
    let mut rest = wav.strip_prefix(b"RIFF")?.get(4..)?.strip_prefix(b"WAVE")?;
    loop {
        let (header, body) = rest.split_at_checked(8)?;
        let size = u32::from_le_bytes(*header.last_chunk()?) as usize;
        if header.starts_with(id) {
            return body.get(..size);
        }
        rest = body.get(size.next_multiple_of(2)..)?;
    }
}

pub fn samples(wav: &[u8]) -> Result<Vec<f32>> {
    let (format, data) = chunk(wav, b"fmt ").zip(chunk(wav, b"data")).context("expected a WAV")?;
    let mono_pcm = [[1, 0, 1, 0], RATE.to_le_bytes(), (2 * RATE).to_le_bytes(), [2, 0, 16, 0]];
    ensure!(format.starts_with(mono_pcm.as_flattened()), "expected 16-bit mono PCM at 16 kHz");
    Ok(data
        .as_chunks()
        .0
        .iter()
        .map(|&sample| f32::from(i16::from_le_bytes(sample)) / 32768.0)
        .collect())
}

fn matrix(shape: [usize; 2], device: &Device, value: impl Fn(usize, usize) -> f64) -> Tensor<2> {
    let values = (0..shape[0] * shape[1]).map(|at| value(at / shape[1], at % shape[1]) as f32);
    Tensor::from_data(TensorData::new(values.collect(), shape), device)
}

/// Triangles of equal area on Slaney's scale, which is linear up to 15 mels at 1 kHz.
fn filters(device: &Device) -> Tensor<2> {
    let step = 6.4f64.ln() / 27.0;
    let top = 15.0 + (f64::from(RATE) / 2000.0).ln() / step;
    let edge = |index: usize| match top * index as f64 / (BANDS + 1) as f64 {
        mel @ ..15.0 => 1000.0 * mel / 15.0,
        mel => 1000.0 * (step * (mel - 15.0)).exp(),
    };
    matrix([BANDS, BINS], device, |band, bin| {
        let [low, peak, high] = [band, band + 1, band + 2].map(edge);
        let hertz = f64::from(RATE) * bin as f64 / WINDOW as f64;
        let height = ((hertz - low) / (peak - low)).min((high - hertz) / (high - peak));
        height.max(0.0) * 2.0 / (high - low)
    })
}

/// `[BANDS, FRAMES]`.
pub fn log_mel(mut samples: Vec<f32>, device: &Device) -> Tensor<2> {
    samples.resize(FRAMES * HOP, 0.0);
    let last = samples.len() - 1;
    // Frames are centred, and mirrored at both ends.
    let frames = matrix([WINDOW, FRAMES], device, |at, frame| {
        samples[last - last.abs_diff((frame * HOP + at).abs_diff(WINDOW / 2))].into()
    });
    let [real, imaginary] = [f64::cos, f64::sin].map(|wave| {
        let basis = matrix([BINS, WINDOW], device, |bin, at| {
            let angle = TAU * at as f64 / WINDOW as f64;
            wave(angle * bin as f64) * (1.0 - angle.cos()) / 2.0
        });
        basis.matmul(frames.clone())
    });
    let power = filters(device).matmul(real.square() + imaginary.square());
    let levels = power.clamp_min(1e-10).log() / 10f64.ln();
    let floor = levels.clone().max().into_scalar::<f64>() - 8.0;
    (levels.clamp_min(floor) + 4.0) / 4.0
}
