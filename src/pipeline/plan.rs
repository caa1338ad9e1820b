//! Decides what becomes of each parameter, and finds every fault before one is changed.

use std::collections::HashMap;

use burn::tensor::{Bool, Tensor};
use cubequant::Scheme;

use crate::{
    Error, FloatReport, Layers, QuantizeTensor, Recipe, Report, Result, WeightReport,
    algorithms::check_finite,
    burn_shims::readback::ReadBack,
    layer::{FloatParam, check_roles},
    ops::check,
    recipe::{
        Candidate, Choice, Effect, WeightRole, bits_per_weight, choose_schemes, scheme_or_none,
        short_block_note,
    },
};

/// The report names an undeclared parameter of this many values.
const LARGE: usize = 4096;

/// A parameter that holds one of the report's weights. Tied parameters hold the same.
#[derive(Clone)]
pub(crate) struct Holder {
    pub name: String,
    pub row: usize,
    /// Whether that row's matrix has this parameter's first two axes swapped.
    pub swapped: bool,
}

/// Where the weights' schemes come from.
#[derive(Clone, Copy)]
pub(crate) enum Goal<'a> {
    Pack(&'a Recipe),
    Train(&'a Recipe),
    /// From the quantizers of a prepared model.
    Convert,
}

impl Goal<'_> {
    /// One for each layer's weight.
    fn choices(self, layers: &[&FloatParam], params: &[FloatParam]) -> Result<Vec<Choice>> {
        let (Self::Pack(recipe) | Self::Train(recipe)) = self else {
            let scheme = |param: &FloatParam| {
                Some(param.state.as_ref()?.parts.faked.as_ref()?.scheme().clone())
            };
            return Ok(layers
                .iter()
                .map(|param| Choice { scheme: scheme(param), spared: None })
                .collect());
        };
        let matrices = params.iter().filter(|param| param.shape.len() > 1);
        recipe.check_declarations(matrices.map(|param| &param.name[..]))?;
        check_roles(params)?;
        recipe.selections().try_for_each(|(rule, effect)| check_rule(&rule, effect, params))?;
        let candidates = layers.iter().filter_map(|param| {
            let role = param.role?;
            let (shape, experts) = (role.matrix_shape(&param.shape), param.shape[0]);
            Some(Candidate { name: &param.name, kind: role.kind, shape, experts, tie: param.id })
        });
        choose_schemes(recipe, &Vec::from_iter(candidates))
    }
}

pub(crate) struct Plan {
    /// By the parameter's name.
    pub holders: HashMap<String, Holder>,
    /// Complete but for the rounding errors, which packing fills in.
    pub report: Report,
}

impl Plan {
    pub fn new(params: &[FloatParam], goal: Goal<'_>) -> Result<Self> {
        let mut plan = Self { holders: HashMap::new(), report: Report::default() };
        // Layers come first, so that a tie from any other module finds its layer.
        let (layers, others): (Vec<_>, Vec<_>) =
            params.iter().partition(|param| param.role.is_some());
        let mut choices = goal.choices(&layers, params)?.into_iter();
        let mut owners: HashMap<_, Vec<(&FloatParam, Holder)>> = HashMap::new();
        for param in layers.into_iter().chain(others) {
            let owners = owners.entry(param.id).or_default();
            let holder = plan.add(param, choices.next(), goal, owners);
            let holder = holder.map_err(|error| error.of_weight(&param.name))?;
            plan.holders.extend(holder.map(|holder| (param.name.clone(), holder)));
        }
        Ok(plan)
    }

    /// `owners` are the weights so far with this parameter's id.
    fn add<'a>(
        &mut self,
        param: &'a FloatParam,
        choice: Option<Choice>,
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
                (Goal::Pack(recipe) | Goal::Train(recipe), Some(role)) => {
                    recipe.for_activations(&param.name, role) != [None, None]
                }
                _ => false,
            };
            return match scheme.flatten().is_some() || has_activations {
                true => Err(Error::Reparameterized { found }),
                false => Ok(None),
            };
        }
        for (owner, holder) in owners.iter() {
            if let Some(swapped) = orientation(param, owner, holder.swapped)? {
                let row = &mut self.report.weights[holder.row];
                if let Some(scheme) = scheme.filter(|scheme| *scheme != row.scheme.as_ref()) {
                    let [scheme, other_scheme] =
                        [scheme, row.scheme.as_ref()].map(scheme_or_none::name);
                    return Err(Error::Tied { scheme, other: owner.name.clone(), other_scheme });
                }
                row.tied.push(param.name.clone());
                return Ok(Some(Holder { name: param.name.clone(), row: holder.row, swapped }));
            }
        }
        let Some(role) = param.role else {
            let (name, shape, bytes) = (param.name.clone(), param.shape.clone(), (param.bytes)());
            self.report.other_bytes += bytes;
            if param.is_bare() && shape.iter().product::<usize>() >= LARGE {
                self.report.left_in_floats.push(FloatReport { name, shape, bytes });
            }
            return Ok(None);
        };
        let holder = Holder {
            name: param.name.clone(),
            row: self.report.weights.len(),
            swapped: role.swapped,
        };
        self.report.weights.push(row(param, role, choice.unwrap_or_default(), goal)?);
        owners.push((param, holder.clone()));
        Ok(Some(holder))
    }
}

fn row(
    param: &FloatParam,
    role: WeightRole,
    Choice { scheme, spared }: Choice,
    goal: Goal<'_>,
) -> Result<WeightReport> {
    let mut bytes = (param.bytes)();
    let (float_bytes, mut note) = (bytes, None);
    if let Some(scheme) = &scheme {
        let matrix = param.matrix_as(role);
        bytes = check::layout(&matrix, scheme)?.bytes();
        note = short_block_note(scheme, &matrix.dims());
        check::ensure_fuser(&matrix.device())?;
        check_range(matrix, scheme, goal)?;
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
        calibrated: Default::default(),
    })
}

/// Whether `param` needs its axes swapped to equal the owner's matrix. `None` if they are not tied.
///
/// A shared id is not proof: `Param::map` keeps the id whatever it does to the values.
fn orientation(
    param: &FloatParam,
    owner: &FloatParam,
    owner_swapped: bool,
) -> Result<Option<bool>> {
    let Some(role) = owner.role.filter(|_| param.shape.len() == owner.shape.len()) else {
        return Ok(None);
    };
    let expected = owner.matrix(owner_swapped);
    let usual = param.role.is_some_and(|role| role.swapped);
    for swapped in [usual, !usual] {
        let matrix = param.matrix_as(WeightRole { swapped, ..role });
        let is_alike = (matrix.dims(), matrix.dtype(), matrix.device())
            == (expected.dims(), expected.dtype(), expected.device());
        if is_alike && all(matrix.equal(expected.clone()))? {
            return Ok(Some(swapped));
        }
    }
    Ok(None)
}

/// Checks that no value is too large for the scheme, and that not all are too small.
fn check_range(matrix: Tensor<2>, scheme: &Scheme, goal: Goal<'_>) -> Result<()> {
    check_finite(matrix.clone())?;
    if matrix.dims().contains(&0) {
        return Ok(());
    }
    let ends = Tensor::cat(vec![matrix.clone().min(), matrix.clone().max()], 0);
    let ends = ends.read_vec::<f32>()?;
    scheme.check_range(ends[0], ends[1])?;
    // Training may yet grow a weight that starts tiny.
    if matches!(goal, Goal::Train(_)) {
        return Ok(());
    }
    check::underflow(scheme, [ends[0], ends[1]], || {
        all(matrix.fake_quantize(scheme)?.equal_elem(0.0))
    })
}

fn all(flags: Tensor<2, Bool>) -> Result<bool> {
    flags.all().read_scalar()
}

fn check_rule(rule: &Layers, effect: Effect, params: &[FloatParam]) -> Result<()> {
    let weights = params.iter().filter_map(|param| {
        let role = param.role.filter(|role| role.has_qforward || effect != Effect::Activations)?;
        Some((&param.name[..], role.kind))
    });
    let Err(unmatched) = rule.check_matches(weights) else { return Ok(()) };
    let is_named =
        |param: &&FloatParam| param.is_bare() && rule.pattern.is_some() && rule.names(&param.name);
    match params.iter().find(is_named) {
        None => Err(unmatched),
        // It stays in floats, as the rule asks.
        Some(_) if effect == Effect::Skips => Ok(()),
        Some(param) => Err(Error::Undeclared { rule: rule.to_string(), name: param.name.clone() }),
    }
}
