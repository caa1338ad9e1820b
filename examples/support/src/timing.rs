//! Timing jobs in turn, so that a noisy machine slows them alike.

use std::time::Instant;

use anyhow::Result;

/// The median seconds of each job over `samples` turns, after `warm_ups` that do not count. A job on a
/// GPU must end by reading its result.
pub fn seconds<const N: usize>(
    warm_ups: usize,
    samples: usize,
    mut jobs: [&mut dyn FnMut() -> Result<()>; N],
) -> Result<[f64; N]> {
    let mut times = [(); N].map(|()| Vec::new());
    for _ in 0..warm_ups + samples {
        for (job, times) in jobs.iter_mut().zip(&mut times) {
            let start = Instant::now();
            job()?;
            times.push(start.elapsed().as_secs_f64());
        }
    }
    Ok(times.map(|mut times| median(&mut times[warm_ups..])))
}

pub fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
