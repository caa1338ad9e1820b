//! The schemes that a budget chooses from, unless it is given others.

use cubequant::{Granularity, Mapping, Scheme};

use crate::Result;

/// The group sizes of the usual schemes.
pub(crate) const GROUPS: [usize; 3] = [32, 64, 128];

const GGML: &str = "q2_k q3_k iq4_xs q4_k q4_0 iq4_nl q4_1 q5_k q5_0 q5_1 q6_k q8_0";

/// Unsigned integers of each width, in each of `groups` and by channel.
pub(crate) fn usual_schemes(groups: &[usize], mapping: Mapping) -> Result<Vec<Scheme>> {
    let of_width = |bits| {
        let grouped = groups.iter().map(move |&size| Scheme::unsigned(bits).group(size));
        let builders = grouped.chain([Scheme::unsigned(bits).axis(0)]);
        builders.map(|builder| Ok(builder.mapping(mapping).build()?))
    };
    [2, 3, 4, 5, 6, 8].into_iter().flat_map(of_width).collect()
}

/// The types that GGUF can hold for rows of `inputs` values. It has no partial blocks.
pub(crate) fn ggml_schemes(inputs: usize) -> Result<Vec<Scheme>> {
    let mut schemes = GGML.split(' ').map(str::parse).collect::<Result<Vec<Scheme>, _>>()?;
    schemes.retain(|scheme| {
        matches!(scheme.granularity(), Granularity::Block(block) if inputs.is_multiple_of(block[0]))
    });
    Ok(if schemes.is_empty() { vec![Scheme::f16()] } else { schemes })
}
