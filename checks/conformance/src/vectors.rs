//! Reads the cases, and compares outputs with them.

use std::{
    collections::{BTreeMap, HashMap},
    rc::Rc,
};

use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use serde_json::Value;

/// A tensor of any of the vectors' types, all of which `f64` holds exactly.
pub struct Array {
    pub shape: Vec<usize>,
    pub dtype: Dtype,
    values: Vec<f64>,
}

impl Array {
    pub fn floats(&self) -> Vec<f32> {
        self.values.iter().map(|&value| value as f32).collect()
    }

    pub fn integers(&self) -> Vec<i32> {
        self.values.iter().map(|&value| value as i32).collect()
    }
}

/// What an implementation gave, by role, in row-major order.
#[derive(Default)]
pub struct Outputs(HashMap<String, Vec<f64>>);

impl Outputs {
    pub fn and<T: Into<f64>>(mut self, role: &str, values: Vec<T>) -> Self {
        self.0.entry(role.into()).or_default().extend(values.into_iter().map(Into::into));
        self
    }
}

#[derive(Deserialize)]
pub struct Case {
    pub name: String,
    family: String,
    op: String,
    pub params: Value,
    compare: Value,
    inputs: BTreeMap<String, String>,
    outputs: BTreeMap<String, String>,
    #[serde(skip)]
    arrays: Rc<HashMap<String, Array>>,
}

impl Case {
    pub fn op(&self) -> String {
        format!("{}/{}", self.family, self.op)
    }

    pub fn input(&self, role: &str) -> &Array {
        &self.arrays[&self.inputs[role]]
    }

    pub fn output(&self, role: &str) -> &Array {
        &self.arrays[&self.outputs[role]]
    }

    /// The first way in which `outputs` differ from the oracle's. A missing output is one.
    pub fn mismatch(&self, outputs: &Outputs) -> Option<String> {
        self.outputs.iter().find_map(|(role, key)| {
            let (expected, actual) =
                (&self.arrays[key].values, outputs.0.get(&role[..]).map_or(&[][..], |v| v));
            if expected.len() != actual.len() {
                return Some(format!(
                    "{} {role}: {} values, expected {}",
                    self.name,
                    actual.len(),
                    expected.len()
                ));
            }
            let bound = |name: &str| self.compare["tolerance"][role][name].as_f64().unwrap_or(0.0);
            let agree = |a: f64, e: f64| {
                a == e
                    || (a.is_nan() && e.is_nan())
                    || (a - e).abs() <= bound("atol") + bound("rtol") * e.abs()
            };
            let at = actual.iter().zip(expected).position(|(&a, &e)| !agree(a, e))?;
            Some(format!(
                "{} {role}[{at}]: {:e}, expected {:e}",
                self.name, actual[at], expected[at]
            ))
        })
    }
}

/// Gives the file of this name in the vectors' folder.
pub type ReadFile<'a> = &'a dyn Fn(&str) -> Vec<u8>;

pub fn load(read: ReadFile<'_>) -> Vec<Case> {
    let mut index: Value = serde_json::from_slice(&read("cases.json")).unwrap();
    let mut cases: Vec<Case> = serde_json::from_value(index["cases"].take()).unwrap();
    let mut families = HashMap::new();
    for case in &mut cases {
        let file = format!("{}.safetensors", case.family);
        case.arrays =
            Rc::clone(families.entry(file).or_insert_with_key(|file| Rc::new(arrays(&read(file)))));
    }
    cases
}

fn arrays(file: &[u8]) -> HashMap<String, Array> {
    fn widen<T: bytemuck::Pod + Into<f64>>(bytes: &[u8]) -> Vec<f64> {
        bytemuck::pod_collect_to_vec::<u8, T>(bytes).into_iter().map(Into::into).collect()
    }
    let tensors = SafeTensors::deserialize(file).unwrap().tensors().into_iter();
    tensors
        .map(|(name, tensor)| {
            let values = match tensor.dtype() {
                Dtype::F32 => widen::<f32>(tensor.data()),
                Dtype::F16 => widen::<half::f16>(tensor.data()),
                Dtype::BF16 => widen::<half::bf16>(tensor.data()),
                Dtype::I32 => widen::<i32>(tensor.data()),
                Dtype::U8 => widen::<u8>(tensor.data()),
                other => panic!("{name} has the unexpected type {other}"),
            };
            (name, Array { shape: tensor.shape().to_vec(), dtype: tensor.dtype(), values })
        })
        .collect()
}
