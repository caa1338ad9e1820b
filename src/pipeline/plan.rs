//! Decides what becomes of each parameter, and finds every fault before one is changed.

use std::collections::HashMap;

use burn::tensor::{Bool, Tensor};
use cubequant::Scheme;

use crate::{
    Error, Layers, Recipe, Report, Result, WeightReport,
    algorithms::check_finite,
    layer::{FloatParam, matrix_shape},
    recipe::{
        Candidate, Choice, WeightRole, bits_per_weight, choose_schemes, scheme_or_none,
        short_block_note,
    },
    tensor::checked_layout,
};

/// A parameter that is to read from a row of the report.
#[derive(Clone, Copy)]
pub(crate) struct Holder {
    pub row: usize,
    /// Whether that row's matrix has this parameter's first two axes swapped.
    pub swapped: bool,
}

/// Where the weights' schemes come from.
#[derive(Clone, Copy)]
pub(crate) enum Goal<'a> {
    Follow(&'a Recipe),
    /// From the quantizers that a recipe gave them before.
    Convert,
}

impl Goal<'_> {
    /// One for each layer's weight.
    fn choices(self, layers: &[&FloatParam]) -> Result<Vec<Choice>> {
        let Self::Follow(recipe) = self else {
            let scheme = |param: &FloatParam| {
                Some(param.state.as_ref()?.parts.fake_quant.as_ref()?.scheme().clone())
            };
            return Ok(layers
                .iter()
                .map(|own| Choice { scheme: scheme(own), spared: None })
                .collect());
        };
        recipe
            .selections()
            .try_for_each(|(rule, needs_qforward)| check_rule(&rule, needs_qforward, layers))?;
        let candidates = layers.iter().filter_map(|param| {
            let role = param.role?;
            let shape = matrix_shape(&param.shape, role.swapped);
            Some(Candidate { name: &param.name, kind: role.kind, shape, tie: param.id })
        });
        choose_schemes(recipe, &Vec::from_iter(candidates))
    }
}

pub(crate) struct Plan {
    /// By the parameter's name.
    pub holders: HashMap<String, Holder>,
    /// Complete but for the errors.
    pub report: Report,
}

impl Plan {
    pub fn new(found: &[FloatParam], goal: Goal<'_>) -> Result<Self> {
        let mut plan = Self { holders: HashMap::new(), report: Report::default() };
        // Layers come first, so that a tie from any other module finds its layer.
        let (layers, others): (Vec<_>, Vec<_>) =
            found.iter().partition(|param| param.role.is_some());
        let mut choices = goal.choices(&layers)?.into_iter();
        let mut owners: HashMap<_, Vec<(&FloatParam, Holder)>> = HashMap::new();
        for param in layers.into_iter().chain(others) {
            let owners = owners.entry(param.id).or_default();
            let holder = plan.add((param, choices.next()), goal, owners);
            let holder = holder.map_err(|error| error.of_weight(&param.name))?;
            plan.holders.extend(holder.map(|holder| (param.name.clone(), holder)));
        }
        Ok(plan)
    }

    /// `owners` are the weights so far with this parameter's id.
    fn add<'a>(
        &mut self,
        (param, choice): (&'a FloatParam, Option<Choice>),
        goal: Goal<'_>,
        owners: &mut Vec<(&'a FloatParam, Holder)>,
    ) -> Result<Option<Holder>> {
        let scheme = choice.as_ref().map(|choice| choice.scheme.as_ref());
        let is_prepared =
            matches!(goal, Goal::Convert) && param.state.is_some() && param.packed().is_none();
        if let Some(found) = param.reparameterized.clone().filter(|_| !is_prepared) {
            self.report.other_bytes += param.packed().map_or_else(&param.bytes, |packed| {
                packed.matrix.bytes() + packed.transform.bytes()
            });
            let has_activations = match (goal, param.role) {
                (Goal::Follow(recipe), Some(role)) => {
                    recipe.for_activations(&param.name, role) != [None, None]
                }
                _ => false,
            };
            return match scheme.flatten().is_some() || has_activations {
                true => Err(Error::Reparameterized { found }),
                false => Ok(None),
            };
        }
        for &(owner, holder) in owners.iter() {
            if let Some(swapped) = orientation(param, owner, holder.swapped)? {
                let row = &mut self.report.weights[holder.row];
                if let Some(scheme) = scheme.filter(|scheme| *scheme != row.scheme.as_ref()) {
                    let [scheme, other_scheme] =
                        [scheme, row.scheme.as_ref()].map(scheme_or_none::name);
                    return Err(Error::Tied { scheme, other: owner.name.clone(), other_scheme });
                }
                row.tied.push(param.name.clone());
                return Ok(Some(Holder { swapped, ..holder }));
            }
        }
        let Some(role) = param.role else {
            self.report.other_bytes += (param.bytes)();
            return Ok(None);
        };
        let holder = Holder { row: self.report.weights.len(), swapped: role.swapped };
        self.report.weights.push(row(param, role, choice.unwrap_or_default())?);
        owners.push((param, holder));
        Ok(Some(holder))
    }
}

fn row(
    param: &FloatParam,
    role: WeightRole,
    Choice { scheme, spared }: Choice,
) -> Result<WeightReport> {
    let mut bytes = (param.bytes)();
    let (float_bytes, mut note) = (bytes, None);
    if let Some(scheme) = &scheme {
        let matrix = (param.matrix)(role.swapped);
        bytes = checked_layout(&matrix, scheme)?.bytes();
        note = short_block_note(scheme, &matrix.dims());
        crate::ops::check::ensure_fuser(&matrix.device())?;
        check_range(matrix, scheme)?;
    }
    let parameters = param.shape.iter().product();
    Ok(WeightReport {
        name: param.name.clone(),
        tied: Vec::new(),
        kind: role.kind,
        scheme,
        parameters,
        float_bytes,
        bytes,
        bits_per_weight: bits_per_weight(bytes, parameters),
        error: 0.0,
        note,
        spared: spared.map(String::from),
    })
}

/// How `param` gives the owner's matrix, if it does.
///
/// A shared id is not proof: `Param::map` keeps the id whatever it does to the values.
fn orientation(
    param: &FloatParam,
    owner: &FloatParam,
    owner_swapped: bool,
) -> Result<Option<bool>> {
    if param.shape.len() != owner.shape.len() {
        return Ok(None);
    }
    let expected = (owner.matrix)(owner_swapped);
    let own = param.role.is_some_and(|role| role.swapped);
    for swapped in [own, !own] {
        let matrix = (param.matrix)(swapped);
        let is_alike = (matrix.dims(), matrix.dtype(), matrix.device())
            == (expected.dims(), expected.dtype(), expected.device());
        if is_alike && all(matrix.equal(expected.clone()))? {
            return Ok(Some(swapped));
        }
    }
    Ok(None)
}

/// Checks that the scheme can hold every value.
pub(crate) fn check_range(matrix: Tensor<2>, scheme: &Scheme) -> Result<()> {
    check_finite(matrix.clone())?;
    if matrix.dims().contains(&0) {
        return Ok(());
    }
    let ends = Tensor::cat(vec![matrix.clone().min(), matrix.max()], 0);
    let ends = ends.try_into_vec_as::<f32>().map_err(Error::device)?;
    Ok(scheme.check_range(ends[0], ends[1])?)
}

fn all(flags: Tensor<2, Bool>) -> Result<bool> {
    flags.all().try_into_scalar().map_err(Error::device)
}

fn check_rule(rule: &Layers, needs_qforward: bool, found: &[&FloatParam]) -> Result<()> {
    let role = |param: &FloatParam| param.role.filter(|role| role.has_qforward || !needs_qforward);
    rule.check_matches(found.iter().filter_map(|param| Some((&param.name[..], role(param)?.kind))))
}
