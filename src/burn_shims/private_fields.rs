//! Reading the fields of four structs that Burn keeps private and has no getters for.
//!
//! Each is read through a mirror: a struct with the same fields in the same order. Rust does not
//! promise that two such structs have one layout, although its compiler gives them one. So the
//! build fails if the compiler lays out two copies of a mirror differently, or if the size is not
//! that of Burn's struct, and the first read panics if Burn's fields have other names.

use std::{fmt::Debug, mem::offset_of, sync::OnceLock};

use burn::{
    nn::{Dropout, Linear, attention, transformer},
    tensor::{Bool, Tensor},
};

/// The fields that a derived `Debug` prints, in the order of their declaration.
fn field_names(value: &impl Debug) -> Vec<String> {
    let name = |line: &str| {
        let (name, _) = line.strip_prefix("    ")?.split_once(':')?;
        (!name.starts_with(' ')).then(|| name.to_owned())
    };
    format!("{value:#?}").lines().filter_map(name).collect()
}

macro_rules! mirror {
    ($module:ident::$name:ident { $($field:ident: $type:ty,)* }) => {
        #[derive(Clone)]
        pub(crate) struct $name {
            $(pub $field: $type,)*
        }

        const _: () = {
            struct Twin {
                $($field: $type,)*
            }
            assert!(size_of::<$name>() == size_of::<$module::$name>());
            assert!(align_of::<$name>() == align_of::<$module::$name>());
            $(assert!(offset_of!($name, $field) == offset_of!(Twin, $field));)*
        };

        impl $name {
            pub fn of(value: &$module::$name) -> &Self {
                static FIELDS: OnceLock<Vec<String>> = OnceLock::new();
                assert_eq!(
                    FIELDS.get_or_init(|| field_names(value))[..],
                    [$(stringify!($field)),*],
                    "qforward: this version of Burn has changed the fields of `{}`",
                    stringify!($name),
                );
                // SAFETY: the two structs are declared alike, and one compiler lays them out
                // alike. The checks above stand guard over both.
                unsafe { &*std::ptr::from_ref(value).cast::<Self>() }
            }
        }
    };
}

mirror!(attention::MhaInput {
    query: Tensor<3>,
    key: Tensor<3>,
    value: Tensor<3>,
    mask_pad: Option<Tensor<2, Bool>>,
    mask_attn: Option<Tensor<3, Bool>>,
});

mirror!(attention::CrossAttention {
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    dropout: Dropout,
    n_heads: usize,
    n_heads_kv: usize,
    d_head: usize,
    scale: f64,
    min_float: f64,
    quiet_softmax: bool,
});

mirror!(transformer::TransformerEncoderInput {
    tensor: Tensor<3>,
    mask_pad: Option<Tensor<2, Bool>>,
    mask_attn: Option<Tensor<3, Bool>>,
});

mirror!(transformer::TransformerDecoderInput {
    target: Tensor<3>,
    target_mask_pad: Option<Tensor<2, Bool>>,
    target_mask_attn: Option<Tensor<3, Bool>>,
    memory: Tensor<3>,
    memory_mask_pad: Option<Tensor<2, Bool>>,
    memory_mask_attn: Option<Tensor<3, Bool>>,
});
