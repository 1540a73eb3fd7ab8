//! Saving and loading. The file holds whole tensors by name, so it fits any world size.

use std::path::Path;

use nccl::{DataType, DynBuffer, Result};
use safetensors::Dtype;

use super::{AdamW, AdamWConfig, amount};
use crate::state::{Courier, StateFile};
use crate::{GradientSync, Loaded, invalid};

const MOMENTS: [&str; 2] = ["exp_avg", "exp_avg_sq"];
/// The learning rate, the two betas and epsilon.
const SETTINGS: &str = "adamw";

impl AdamW {
    /// Writes the moments, step counts and settings, and every rank's residuals of compression, to
    /// one safetensors file. The weights are not in it. An old file is replaced atomically.
    ///
    /// All ranks must call it, between steps, and it waits. Only rank 0 uses `path`. It holds the
    /// whole state in host memory, and has the communicator's timeout to write it.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](nccl::ErrorKind::InvalidArgument), on every rank, if the file cannot be
    /// written or a rank is in another call; training can go on. The state after a failed step is
    /// never written.
    pub fn save(&self, sync: &mut GradientSync, path: impl AsRef<Path>) -> Result<()> {
        self.expect_own(sync)?;
        let (mut courier, mut file) = (Courier::new(sync, "save")?, StateFile::default());
        sync.irrevocably(|sync| {
            self.collect(&mut courier, &mut file, sync.config.sharded)?;
            sync.collect_residuals(&mut courier, &mut file)
        })?;
        courier.write(file, path.as_ref())
    }

    /// Replaces the state and the settings by those that [`save`](Self::save) wrote, at any world
    /// size, bucket size and sharding. All ranks must call it, between steps, and it waits. Only
    /// rank 0 uses `path`.
    ///
    /// The residuals are restored too if the world size, reduction and compression are the same.
    /// Otherwise they start again from zero, as [`Loaded::dropped_residuals`] tells.
    ///
    /// # Errors
    ///
    /// On every rank, and with nothing changed:
    /// [`InvalidArgument`](nccl::ErrorKind::InvalidArgument) if the file is missing, damaged,
    /// foreign or of other parameters, and [`Unsupported`](nccl::ErrorKind::Unsupported) for a
    /// later version of the format.
    pub fn load(&mut self, sync: &mut GradientSync, path: impl AsRef<Path>) -> Result<Loaded> {
        self.expect_own(sync)?;
        let mut courier = Courier::new(sync, "load")?;
        let (file, (scalars, fit)) = courier.read(path.as_ref(), |file| {
            Ok((self.check(file)?, sync.residuals_fit(file)?))
        })?;
        sync.irrevocably(|sync| {
            self.restore_scalars(&courier.ranks().broadcast(&scalars, 0)?)?;
            self.restore_moments(&mut courier, &file)?;
            sync.restore_residuals(&mut courier, &file, fit)
        })
    }

    fn collect(&self, courier: &mut Courier, file: &mut StateFile, sharded: bool) -> Result<()> {
        let [beta1, beta2] = self.config.betas;
        let settings = [self.config.learning_rate, beta1, beta2, self.config.epsilon];
        let settings = settings.map(f64::to_le_bytes).concat();
        file.insert(SETTINGS.into(), Dtype::F64, &[4], settings);
        let steps = self.steps.counts().to_vec()?;
        for (&index, steps) in self.layout.order.iter().zip(steps) {
            let (parameter, state) = (&self.layout.parameters[index], &self.states[index]);
            let name = |prefix: &str| format!("{prefix}/{}", parameter.name());
            file.insert(name("step"), Dtype::U64, &[], steps.to_le_bytes().into());
            let decay = state.weight_decay.to_le_bytes().into();
            file.insert(name("weight_decay"), Dtype::F64, &[], decay);
            let own = self.layout.share_of(index).0;
            for (prefix, moment) in MOMENTS.into_iter().zip(&state.moments) {
                let (size, gives) = (moment.data_type().size(), sharded || courier.is_root());
                let bytes = courier.collect(parameter.len() * size, |bytes| {
                    if gives {
                        let mut part = bytes.slice(own.start * size..own.end * size);
                        part.copy_from(moment.view().as_bytes())?;
                    }
                    Ok(())
                })?;
                file.insert(name(prefix), dtype_of(moment), parameter.shape(), bytes);
            }
        }
        Ok(())
    }

    /// Checks that the file fits, and returns its words: the settings, then the step count and the
    /// weight decay of each slot.
    fn check(&self, file: &StateFile) -> Result<Vec<u8>> {
        if !file.tensors.contains_key(SETTINGS) {
            return Err(invalid("it holds no state of AdamW"));
        }
        let mut scalars = file.expect(SETTINGS, Dtype::F64, &[4])?.to_vec();
        config_of(&self.config, scalars.as_chunks().0).check()?;
        for &index in &self.layout.order {
            let parameter = &self.layout.parameters[index];
            let name = |prefix: &str| format!("{prefix}/{}", parameter.name());
            for (prefix, moment) in MOMENTS.into_iter().zip(&self.states[index].moments) {
                file.expect(&name(prefix), dtype_of(moment), parameter.shape())?;
            }
            scalars.extend(file.expect(&name("step"), Dtype::U64, &[])?);
            let decay = file.expect(&name("weight_decay"), Dtype::F64, &[])?;
            amount("weight decay", f64::from_le_bytes(decay.as_chunks().0[0]))?;
            scalars.extend(decay);
        }
        file.expect_only("step/", &self.layout.parameters)?;
        Ok(scalars)
    }

    fn restore_scalars(&mut self, scalars: &[u8]) -> Result<()> {
        let (settings, slots) = scalars.as_chunks().0.split_at(4);
        self.config = config_of(&self.config, settings);
        let mut steps = Vec::new();
        for (&index, &[count, decay]) in self.layout.order.iter().zip(slots.as_chunks().0) {
            steps.push(u64::from_le_bytes(count));
            self.states[index].weight_decay = f64::from_le_bytes(decay);
        }
        self.steps.counts_mut().copy_from_host(&steps)
    }

    fn restore_moments(&mut self, courier: &mut Courier, file: &StateFile) -> Result<()> {
        for &index in &self.layout.order {
            let (parameter, own) = (
                &self.layout.parameters[index],
                self.layout.share_of(index).0,
            );
            for (prefix, moment) in MOMENTS.into_iter().zip(&mut self.states[index].moments) {
                let size = moment.data_type().size();
                let given = file.bytes(&format!("{prefix}/{}", parameter.name()));
                let whole = courier.distribute(parameter.len() * size, given)?;
                let part = whole.slice(own.start * size..own.end * size);
                moment.view_mut().as_bytes().copy_from(part)?;
            }
        }
        Ok(())
    }
}

/// The weight decay stays, as the file has one for each parameter instead.
fn config_of(old: &AdamWConfig, words: &[[u8; 8]]) -> AdamWConfig {
    let [rate, beta1, beta2, epsilon] = [0, 1, 2, 3].map(|at| f64::from_le_bytes(words[at]));
    old.clone()
        .learning_rate(rate)
        .betas(beta1, beta2)
        .epsilon(epsilon)
}

fn dtype_of(moment: &DynBuffer) -> Dtype {
    match moment.data_type() {
        DataType::F64 => Dtype::F64,
        _ => Dtype::F32,
    }
}
