//! The samples and the first weights: from files, checked against each other, or made up.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device::Cpu, Tensor, safetensors};
use fastrand::Rng;

type Tensors = HashMap<String, Tensor>;

const HIDDEN: usize = 64;
/// For weights that are sized by the largest label.
const MAX_CLASSES: usize = 100_000;

pub struct Inputs {
    pub x: Tensor,
    pub y: Tensor,
    pub weights: Tensors,
}

impl Inputs {
    pub fn read(data: Option<&Path>, init: Option<&Path>) -> Result<Self> {
        let mut rng = Rng::with_seed(0);
        let weights = init
            .map(|path| from_file(path, check_weights))
            .transpose()?;
        let (x, y) = match data {
            Some(path) => from_file(path, check_samples)?,
            None => clusters(weights.as_ref().map_or(Ok((32, 10)), sizes)?, &mut rng)?,
        };
        let (features, top_label) = (x.dim(1)?, y.max(0)?.to_scalar::<u32>()? as usize);
        let weights = match weights {
            Some(weights) => weights,
            None if top_label < MAX_CLASSES => random_weights(features, top_label + 1, &mut rng)?,
            None => bail!(
                "y has the label {top_label}, but without --init the most classes are {MAX_CLASSES}"
            ),
        };
        let (inputs, classes) = sizes(&weights)?;
        ensure!(
            features == inputs,
            "x has {features} columns, but fc1.weight has {inputs}"
        );
        ensure!(
            top_label < classes,
            "y has the label {top_label}, but fc2.weight has only {classes} rows"
        );
        Ok(Self { x, y, weights })
    }
}

fn from_file<T>(path: &Path, check: impl FnOnce(&Tensors) -> Result<T>) -> Result<T> {
    let read = || check(&safetensors::load(path, &Cpu)?);
    read().with_context(|| format!("cannot use {}", path.display()))
}

fn tensor<'a>(file: &'a Tensors, name: &str, dimensions: usize) -> Result<&'a Tensor> {
    let tensor = file
        .get(name)
        .with_context(|| format!("it has no tensor {name}"))?;
    let dims = tensor.dims();
    ensure!(
        dims.len() == dimensions,
        "{name} is {dims:?}, but must be {dimensions}-dimensional"
    );
    ensure!(tensor.elem_count() > 0, "{name} is empty");
    Ok(tensor)
}

fn floats(file: &Tensors, name: &str, dimensions: usize) -> Result<Tensor> {
    let tensor = tensor(file, name, dimensions)?.to_dtype(DType::F32)?;
    let values = tensor.flatten_all()?.to_vec1::<f32>()?;
    ensure!(
        values.iter().all(|value| value.is_finite()),
        "{name} holds a NaN or an infinity"
    );
    Ok(tensor)
}

fn check_samples(file: &Tensors) -> Result<(Tensor, Tensor)> {
    let (x, y) = (floats(file, "x", 2)?, tensor(file, "y", 1)?);
    let (rows, labels) = (x.dim(0)?, y.dim(0)?);
    ensure!(
        rows == labels,
        "x has {rows} rows, but y has {labels} labels"
    );
    ensure!(
        y.dtype().is_int(),
        "y is of {}, but labels are u32",
        y.dtype().as_str()
    );
    let label = |label| u32::try_from(label).with_context(|| format!("y has the label {label}"));
    let labels = y
        .to_dtype(DType::I64)?
        .to_vec1::<i64>()?
        .into_iter()
        .map(label);
    Ok((x, Tensor::new(labels.collect::<Result<Vec<_>>>()?, &Cpu)?))
}

fn check_weights(file: &Tensors) -> Result<Tensors> {
    let mut weights = Tensors::new();
    for layer in ["fc1", "fc2"] {
        let names = [format!("{layer}.weight"), format!("{layer}.bias")];
        let (weight, bias) = (floats(file, &names[0], 2)?, floats(file, &names[1], 1)?);
        let (rows, biases) = (weight.dim(0)?, bias.dim(0)?);
        ensure!(
            rows == biases,
            "{layer}.weight has {rows} rows, but {layer}.bias has {biases} values"
        );
        weights.extend(names.into_iter().zip([weight, bias]));
    }
    let (rows, columns) = (weights["fc1.weight"].dim(0)?, weights["fc2.weight"].dim(1)?);
    ensure!(
        rows == columns,
        "fc1.weight has {rows} rows, but fc2.weight has {columns} columns"
    );
    Ok(weights)
}

/// The numbers of features and of classes.
fn sizes(weights: &Tensors) -> Result<(usize, usize)> {
    Ok((weights["fc1.weight"].dim(1)?, weights["fc2.weight"].dim(0)?))
}

fn uniform(rng: &mut Rng, dims: &[usize], bound: f32) -> Result<Tensor> {
    let values = (0..dims.iter().product()).map(|_: usize| (2.0 * rng.f32() - 1.0) * bound);
    Ok(Tensor::from_iter(values, &Cpu)?.reshape(dims)?)
}

/// As PyTorch initialises a linear layer.
fn random_weights(features: usize, classes: usize, rng: &mut Rng) -> Result<Tensors> {
    let mut weights = Tensors::new();
    for (layer, inputs, outputs) in [("fc1", features, HIDDEN), ("fc2", HIDDEN, classes)] {
        let bound = (inputs as f32).sqrt().recip();
        weights.insert(
            format!("{layer}.weight"),
            uniform(rng, &[outputs, inputs], bound)?,
        );
        weights.insert(format!("{layer}.bias"), uniform(rng, &[outputs], bound)?);
    }
    Ok(weights)
}

/// Noisy points around a centre for each class.
fn clusters((features, classes): (usize, usize), rng: &mut Rng) -> Result<(Tensor, Tensor)> {
    const SAMPLES: usize = 2048;
    let y = Tensor::from_iter((0..SAMPLES).map(|_| rng.u32(..classes as u32)), &Cpu)?;
    let centres = uniform(rng, &[classes, features], 1.0)?.index_select(&y, 0)?;
    Ok(((centres + uniform(rng, &[SAMPLES, features], 2.0)?)?, y))
}
